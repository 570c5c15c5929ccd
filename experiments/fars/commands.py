"""The `llm-` commands: which stages each needs, and what it prints."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from experiments.common.console import Outcome, note
from experiments.common.runs import RunFolder, open_run, slug
from experiments.fars import compare, stored, views
from experiments.fars.settings import Settings, make_settings
from experiments.report import draw_report
from stats.errors import InputError

if TYPE_CHECKING:
    from experiments.fars.stages import ModelStages

_RUNS = Path("runs")


def _stages(model: str, settings: Settings) -> "ModelStages":
    from experiments.fars.stages import ModelStages  # loads PyTorch, which comparing does not need

    return ModelStages(model, settings)


def _folder_name(model: str) -> str:
    return slug(Path(model).resolve().name)


@contextmanager
def _extracted(
    model: str | None, out: Path | None, **options: Any
) -> Iterator[tuple["ModelStages", RunFolder]]:
    settings = make_settings(**options)
    stages = _stages(model or settings.models[0], settings)
    with open_run(out or _RUNS / _folder_name(stages.subject.name)) as run:
        stages.extract(run)
        yield stages, run


def _finish(
    run: RunFolder, settings: Settings, shown: Callable[[], dict[str, pd.DataFrame]]
) -> Outcome:
    stored.derive_tables(run, settings)
    return Outcome(shown(), {"report": draw_report(run)})


def _verdicts(run: RunFolder) -> dict[str, pd.DataFrame]:
    claims = run.table("claims").groupby("model", sort=False)
    return {f"Claims: {model}": views.short_claims(rows) for model, rows in claims}


def _analyse(stages: "ModelStages", run: RunFolder) -> None:
    stages.extract_untrained(run)
    stages.subject.release()
    stored.ensure_analysis(run, stages.settings)


def extract_command(**options: Any) -> Outcome:
    with _extracted(**options) as (stages, run):
        outcome = _finish(
            run, stages.settings, lambda: {"Stimuli": views.forms(run.table("stimuli"))}
        )
        return replace(
            outcome, paths={"activations": run.path / stored.ARRAYS["trained"]} | outcome.paths
        )


def analyze_command(**options: Any) -> Outcome:
    with _extracted(**options) as (stages, run):
        _analyse(stages, run)
        return _finish(run, stages.settings, lambda: _verdicts(run))


def patch_command(**options: Any) -> Outcome:
    with _extracted(**options) as (stages, run):
        stages.intervene(run, stages.targets)

        def shown() -> dict[str, pd.DataFrame]:
            summary = run.table("patch_summary")
            return {
                f"Patching {pair} on the {run.finished[f'patch-{slug(pair)}']['details']['path']} "
                "path: means over layers, with 95% intervals": views.short_patching(summary, pair)
                for pair in stages.settings.pairs
            }

        return _finish(run, stages.settings, shown)


def study_command(out: Path | None, **options: Any) -> Outcome:
    settings = make_settings(**options)
    models = list(dict.fromkeys(settings.models))
    names = [_folder_name(model) for model in models]
    if len(set(names)) < len(names):
        names = [slug(model) for model in models]
    folders = [out] if out and len(models) == 1 else [(out or _RUNS) / name for name in names]
    # All are checked first: a misspelt fifth model should not surface after four studies.
    for stages, folder in zip([_stages(model, settings) for model in models], folders, strict=True):
        note(f"Studying {stages.subject.name} in {folder}")
        with open_run(folder) as run:
            stages.extract(run)
            stages.intervene(run, stages.design.forms)
            _analyse(stages, run)
            outcome = _finish(run, settings, lambda run=run: _verdicts(run))
    return _compare(folders, out, settings) if len(models) > 1 else outcome


def _ensure_analysed(run: RunFolder, settings: Settings) -> None:
    if "extract" not in run.finished:
        raise InputError(f"{run.path} holds no activations. Run llm-extract with --out {run.path}.")
    extraction, analysis = run.finished["extract"], run.finished.get("analyze")
    if analysis and (not settings.controlled or analysis["settings"]["protocol"] == "controlled"):
        note(f"Reusing the analysis in {run.path}")
        return
    own = {name: extraction["settings"][name] for name in ("instances", "dtype")}
    stages = _stages(stored.model_name(run), replace(settings, seed=extraction["seed"], **own))
    stages.extract(run)
    _analyse(stages, run)
    _finish(run, stages.settings, dict)


def _compare(folders: Sequence[Path], out: Path | None, settings: Settings) -> Outcome:
    places = {folder.resolve() for folder in folders}
    if len(places) < max(2, len(folders)):
        raise InputError("Name two or more different run folders to compare.")
    out = out or _RUNS / "+".join(folder.resolve().name for folder in folders)
    if out.resolve() in places:
        raise InputError(f"{out} is one of the runs to compare. Choose another --out.")
    with ExitStack() as stack:
        opened = [stack.enter_context(open_run(folder, create=False)) for folder in folders]
        for run in opened:
            _ensure_analysed(run, settings)
        runs, combined = compare.by_name(opened), stack.enter_context(open_run(out))
        compare.ensure_comparison(combined, runs, settings)
        compare.gather_tables(combined, runs, settings)
        return Outcome(_verdicts(combined), {"report": draw_report(combined)})


def compare_command(runs: Sequence[Path], out: Path | None, **options: Any) -> Outcome:
    return _compare(runs, out, make_settings(**options))
