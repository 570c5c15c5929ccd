"""`compare`: check that the runs are of one table, and set each beside the last."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.ask.reopened import AskedRun
from experiments.ask.saved import has_direction, require_verdicts
from experiments.console import Outcome, note
from experiments.language_models.loading import Loading
from experiments.language_models.memory import free_memory
from experiments.method.findings import Findings
from experiments.method.together import JOINER
from experiments.method.verdicts import USED
from experiments.report.presentation import opening_of
from experiments.run_folder.files import where
from experiments.run_folder.folder import (
    RUNS,
    RunFolder,
    Stage,
    open_run,
    read_run,
    slug,
    unique_slug,
)
from experiments.study import Study
from experiments.tables.positions import LAST, quoted_ends
from experiments.tools.compare import report
from experiments.tools.compare.pairs import Member, compare_pair
from experiments.tools.compare.report import USED_TOGETHER
from jax_rasp.runtime.guest import beside_model
from llm_bridge.stimuli.table import column_name
from stats.edits import PARTS
from stats.errors import InputError, require_choice

_LONGEST_NAME = 100


def _open(folder: Path, loading: Loading) -> AskedRun:
    run = read_run(folder)
    if run.kind == "model":
        raise InputError(f"{folder} is a run of an llm- command. Compare those with llm-compare.")
    run = read_run(folder, "ask")
    require_verdicts(run)
    if has_direction(run):
        raise InputError(f"{folder} judges a supplied direction. Compare runs without --direction.")
    return AskedRun(run, loading)


def _traits(asked: AskedRun, positions: Sequence[str]) -> dict[str, object]:
    """What runs must agree in, by the words for a difference. Row numbers are not among that."""
    table = asked.examples.reindex(columns=["text", "label", "answer", "foil", "messages"])
    splits = asked.design.splits.tolist(), asked.design.sources.tolist()
    found: dict[str, object] = {
        "tables": table.astype(object).fillna("").to_dict("list"),
        "kinds of variable. Give ask the same --kind, --period and --order": asked.texts.kind,
        "splits or sources. Give ask the same --seed, groups and --match": splits,
    }
    other = "Give --at the other positions, or run ask on them alike"
    for name, ends in quoted_ends(asked.texts, positions).items():
        found[f"words at the position {name}. {other}"] = ends
    if LAST in positions:
        found[f"last tokens, because of --suffix. {other}"] = asked.form.suffix
        found[f"last tokens, because of --chat-template. {other}"] = asked.form.chat_template
    return found


def _require_alike(asked: AskedRun, last: AskedRun, positions: Sequence[str]) -> None:
    wanted = _traits(last, positions)
    for difference, value in _traits(asked, positions).items():
        if value != wanted[difference]:
            raise InputError(f"{asked.run.path} and {last.run.path} have different {difference}.")


def _places(runs: Sequence[AskedRun], at: Sequence[str]) -> tuple[list[str], str]:
    """The positions to compare, in the order of the text, and the first part that all have."""
    shared = set.intersection(*(set(asked.probed) for asked in runs))
    parts = [part for part in PARTS if part != "head" and part in {found for _, found in shared}]
    if not parts:
        raise InputError(
            "The runs share no position of a block, an attention or an MLP. Run ask on each with "
            "the same --at and --parts."
        )
    ordered = runs[-1].run.table("positions")["position"]
    positions = [position for position in ordered if (position, parts[0]) in shared]
    wanted = [column_name(name) for names in at for name in names.split(",")]
    for position in wanted:
        require_choice("position", position, positions)
    wanted = wanted or [name for name in positions if not name.startswith("changed+")] or positions
    return [position for position in positions if position in wanted], parts[0]


def _names(folders: Sequence[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [folder.as_posix() for folder in folders]


def _appearance(member: Member) -> pd.DataFrame:
    """A run's own probes and swaps, and its verdicts."""
    asked = member.asked
    sites = where(asked.run.table("sites"), part=member.part)
    is_shown = sites["measure"].isin(["probe", "untrained", "subspace"])
    sites = sites[is_shown & sites["position"].isin(member.positions)]
    verdicts = where(asked.run.table("verdicts"), part=member.part).filter(["position", "verdict"])
    columns = ["position", "part", "layer", "measure", "value", "low", "high", "estimated"]
    table = sites[[*columns, "model", "variable"]].merge(verdicts, on="position")
    single = set(asked.run.table("positions")["position"])
    for joint, verdict in verdicts.to_numpy():  # a position shares in what they earn together
        if verdict == USED and joint not in single:
            table.loc[table["position"].isin(joint.split(JOINER)), "verdict"] = USED_TOGETHER
    table.insert(0, "run", member.name)
    depth = table["layer"].map(asked.share_of_depth)
    return table.assign(share_of_depth=depth, chance=asked.design.chance)


def _ensure_pair(combined: RunFolder, member: Member, reference: Member) -> str:
    name = f"compare-{unique_slug(member.name)}"

    def identity(asked: AskedRun) -> str:
        keys = [asked.run.finished[asked.probed[at, member.part]]["key"] for at in member.positions]
        return hashlib.sha256(repr((keys, asked.can_swap)).encode()).hexdigest()

    stage = Stage(
        name=name,
        title=f"comparison of {member.name} with {reference.name}",
        settings={"positions": member.positions, "part": member.part, "with": reference.name},
        seed=member.asked.design.seed,
        inputs={"run": identity(member.asked), "reference": identity(reference.asked)},
        tables=[f"parts/{name}"],
    )
    Study(combined).ensure(
        stage, lambda: Findings({f"parts/{name}": compare_pair(member, reference)})
    )
    return name


def _derive(combined: RunFolder, members: Sequence[Member], stages: Sequence[str]) -> Findings:
    appearance = pd.concat(map(_appearance, members), ignore_index=True)
    return Findings({"appearance": appearance, "comparison": combined.joined(stages)})


def compare_command(
    folders: Sequence[Path],
    *,
    at: Sequence[str],
    out: Path | None,
    device: str,
    device_map: str | None,
) -> Outcome:
    places = {folder.resolve() for folder in folders}
    if len(places) < max(2, len(folders)):
        raise InputError("Name two or more different run folders to compare.")
    runs = [_open(folder, Loading(device=device, device_map=device_map)) for folder in folders]
    names, (positions, part) = _names(folders), _places(runs, at)
    for asked in runs[:-1]:
        _require_alike(asked, runs[-1], positions)
    joined = "+".join(names)
    if len(joined) > _LONGEST_NAME:
        joined = f"{names[0]:.45}+{len(names) - 2}+{names[-1]:.45}"
    out = out or RUNS / slug(joined)
    if out.resolve() in places:
        raise InputError(f"{out} is one of the runs to compare. Choose another --out.")
    members = [
        Member(name, asked, positions, part) for name, asked in zip(names, runs, strict=True)
    ]
    for member in members:
        if member.asked.was_loaded:
            note(f"{member.name} is of a model that was loaded in Python, so it is only drawn.")
    loadable = [member for member in members if not member.asked.was_loaded]
    with open_run(out, "ask comparison") as combined, beside_model("cpu", free_memory):
        stages = [_ensure_pair(combined, member, loadable[-1]) for member in loadable[:-1]]
        is_rough = any(asked.run.about.get("preset") == "smoke" for asked in runs)
        combined.describe(runs[-1].run.about | ({"preset": "smoke"} if is_rough else {}))
        path = Study(combined).ensure_report(
            report.PRESENTATION,
            partial(_derive, combined, members, stages),
            [asked.run for asked in runs],
            also=repr((names, positions)),
        )
        tables = combined.tables()
    shown = {"Where the variable appears": report.summary(tables["appearance"])}
    if "comparison" in tables:
        shown["At the clearest layer"] = report.at_best_layers(tables["comparison"])
    return Outcome(shown, {"report": path}, answer=opening_of(combined, report.PRESENTATION).answer)
