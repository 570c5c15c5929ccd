"""The contests on whole commands, with their imports and reports, beside earlier commits."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from experiments.language_models.loading import DEFAULT_MODEL
from experiments.run_folder.files import read_table, where
from experiments.tools.bench.agreement import agreement_table
from experiments.tools.bench.contest import Contest, Peer, Setup
from experiments.tools.bench.processes import ROOT, Arguments, code_of, command_entry, run_command
from experiments.tools.bench.statistics import planted
from experiments.tools.bench.subjects import PYTHIA, gpt2, pythia, saved

_RELEASE = "72fff7f"
_SAME_RASP_METHOD = "a1cba46"  # the release probed other positions, so its tables differ


def _values(table: str, column: str, only: Mapping[str, str], tables: Path) -> np.ndarray:
    """A column's numbers, in the order of the columns that name the rows. Of several ranks, it
    is the best."""
    rows = where(read_table(tables / f"{table}.csv"), **only)
    names = ["pair", "variable", "concept", "instance", "layer", "space", "metric", "measure"]
    return rows.groupby([name for name in names if name in rows])[column].max().fillna(0).to_numpy()


def _beside(
    commit: str,
    setup: Setup,
    *,
    size: str,
    arguments: Arguments,
    answer: Callable[[Path], np.ndarray],
    tolerance: float,
    target: float,
    start: Path | None = None,
    keep: Path | None = None,
) -> Contest:
    preset = "smoke" if setup.small else "quick"
    arguments = [*arguments, f"--preset={preset}", f"--seed={setup.seed}"]
    entry = partial(command_entry, arguments=arguments, answer=answer, start=start)
    return Contest(
        size=size,
        ours=entry(ROOT, keep=keep),
        peers=[Peer(f"commit {commit}", lambda: entry(code_of(commit, setup.scratch)), target)],
        tolerance=tolerance,
        repeats=1,
    )


def analysis(setup: Setup) -> Contest:
    """The answers are the scores of the paper's subspaces at each layer."""
    _, x = planted(setup)
    noise = np.random.default_rng([setup.seed, 1]).standard_normal(x.shape, dtype=np.float32)
    trained, untrained = setup.scratch / "trained.npy", setup.scratch / "untrained.npy"
    np.save(trained, x)
    np.save(untrained, noise)
    return _beside(
        _RELEASE,
        setup,
        size="{} stimuli × {} layers × {:,}, with an untrained control".format(*x.shape),
        arguments=["llm-analyze", "--activations", trained, "--untrained", untrained],
        answer=partial(_values, "subspace", "value", {"protocol": "paper"}),
        tolerance=1e-6,
        target=6,
    )


def _on_gpt2(command: Arguments, setup: Setup) -> Contest:
    """The answers are the divergences under the paper's patch."""
    model: str | Path = setup.model or DEFAULT_MODEL
    if not setup.model and setup.has_random_weights:
        model = saved(gpt2(setup), setup.scratch / "gpt2")
    return _beside(
        _RELEASE,
        setup,
        size=f"{' '.join(map(str, command))} on {Path(model).name}",
        arguments=[*command, "--model", model, "--device", setup.device],
        answer=partial(_values, "patching", "kl", {"method": "fars", "donor": "same"}),
        tolerance=1e-3 if setup.on_cpu else 0.05,
        target=1.4,
    )


llm_patch = partial(_on_gpt2, ["llm-patch", "--pair", "en-math"])
llm_study = partial(_on_gpt2, ["llm-study"])


def _on_count(command: str, earlier: str, table: str, condition: str, setup: Setup) -> Contest:
    """Both sides start from the folder that `earlier` leaves. The answers are accuracies."""
    start, options = setup.scratch / earlier, ["count", "--device", setup.device]
    preset = "smoke" if setup.small else "quick"
    if not start.exists():
        sizes = [f"--preset={preset}", f"--seed={setup.seed}"]
        if setup.small and command == "rasp-interchange":  # so little training cannot do the task
            short = ["--set=vocab_size=8", "--set=train_length=10", "--set=test_length=10"]
            run_command(ROOT, ["rasp-compile", *options, *sizes, *short, "--out", start])
        run_command(ROOT, [earlier, *options, *sizes, "--out", start])
    return _beside(
        _SAME_RASP_METHOD,
        setup,
        size=f"{preset} count, after {earlier}",
        arguments=[command, *options],
        answer=partial(_values, table, "accuracy", {"condition": condition}),
        tolerance=0.03,
        target=2,
        start=start,
        keep=setup.scratch / command,
    )


rasp_probe = partial(_on_count, "rasp-probe", "rasp-train", "probes", "trained")
rasp_interchange = partial(_on_count, "rasp-interchange", "rasp-probe", "interchange", "learned")


def _asking(texts: int, setup: Setup) -> Contest:
    table = agreement_table(40 if setup.small else texts, setup.seed)
    table.to_csv(setup.scratch / "agreement.csv", index=False)
    model = saved(pythia(setup), setup.scratch / "pythia") if setup.small else PYTHIA
    arguments: Arguments = ["ask", setup.scratch / "agreement.csv", "--model", model, "--at=last"]
    arguments = [*arguments, "--device", setup.device, f"--seed={setup.seed}"]
    return Contest(
        size=f"ask --at last on {Path(model).name}, {len(table):,} texts",
        ours=command_entry(ROOT, arguments, partial(_values, "sites", "value", {})),
        repeats=1,
    )


ask_200 = partial(_asking, 200)
ask_2000 = partial(_asking, 2000)
ask_20000 = partial(_asking, 20_000)
