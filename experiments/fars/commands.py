"""The `llm-` commands: which stages each needs, and what it prints."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.common.console import Outcome, note
from experiments.common.runs import RUNS, RunFolder, open_run, slug
from experiments.fars import compare, stored, views
from experiments.fars.analysis import check_analysis_size
from experiments.fars.settings import Settings, make_settings
from experiments.report import draw_report
from stats.errors import InputError

if TYPE_CHECKING:
    from experiments.fars.stages import ModelStages


def _stages(model: str, settings: Settings) -> "ModelStages":
    from experiments.fars.stages import ModelStages  # loads PyTorch, which comparing does not need

    return ModelStages(model, settings)


def _folder_name(model: str) -> str:
    return slug(Path(model).resolve().name)


@contextmanager
def _extracted(
    model: str | None, out: Path | None, analysing: bool = False, **options: Any
) -> Iterator[tuple["ModelStages", RunFolder]]:
    settings = make_settings(**options)
    stages = _stages(model or settings.models[0], settings)
    if analysing:
        check_analysis_size(stages.design)
    with open_run(out or RUNS / _folder_name(stages.subject.name), "model") as run:
        stages.extract(run)
        yield stages, run


def _report(run: RunFolder, settings: Settings) -> dict[str, Path]:
    def make() -> None:
        stored.derive_tables(run, settings)
        draw_report(run)

    return {"report": run.ensure_derived(make)}


def _verdicts(run: RunFolder, paths: dict[str, Path]) -> Outcome:
    claims = run.table("claims").groupby("model", sort=False)
    return Outcome({f"Claims: {model}": views.short_claims(rows) for model, rows in claims}, paths)


def _analyse(stages: "ModelStages", run: RunFolder) -> None:
    stages.extract_untrained(run)
    stages.subject.release()
    stored.ensure_analysis(run, stages.settings)


def extract_command(**options: Any) -> Outcome:
    with _extracted(**options) as (stages, run):
        paths = {"activations": run.path / stored.ARRAYS["trained"]} | _report(run, stages.settings)
        return Outcome({"Stimuli": views.forms(run.table("stimuli"))}, paths)


def analyze_command(**options: Any) -> Outcome:
    with _extracted(analysing=True, **options) as (stages, run):
        _analyse(stages, run)
        return _verdicts(run, _report(run, stages.settings))


def patch_command(**options: Any) -> Outcome:
    with _extracted(**options) as (stages, run):
        stages.intervene(run, stages.targets)
        paths, tables = _report(run, stages.settings), {}
        for pair in stages.settings.pairs:
            path = run.finished[f"patch-{slug(pair)}"]["details"]["path"]
            title = f"Patching {pair} on the {path} path: means over layers, with 95% intervals"
            tables[title] = views.short_patching(run.table("patch_summary"), pair)
        return Outcome(tables, paths)


def study_command(out: Path | None, **options: Any) -> Outcome:
    settings = make_settings(**options)
    models = list(dict.fromkeys(settings.models))
    names = [_folder_name(model) for model in models]
    if len(set(names)) < len(names):
        names = [slug(model) for model in models]
    folders = [out] if out and len(models) == 1 else [(out or RUNS) / name for name in names]
    # All are checked first: a misspelt fifth model should not surface after four studies.
    prepared = [_stages(model, settings) for model in models]
    check_analysis_size(prepared[0].design)
    if out and len(models) > 1:
        with open_run(out, "comparison"):
            pass
    for stages, folder in zip(prepared, folders, strict=True):
        note(f"Studying {stages.subject.name} in {folder}")
        with open_run(folder, "model") as run:
            stages.extract(run)
            stages.intervene(run, stages.design.forms)
            _analyse(stages, run)
            outcome = _verdicts(run, _report(run, settings))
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
    check_analysis_size(stages.design)
    stages.extract(run)
    _analyse(stages, run)


def _compare(folders: Sequence[Path], out: Path | None, settings: Settings) -> Outcome:
    places = {folder.resolve() for folder in folders}
    if len(places) < max(2, len(folders)):
        raise InputError("Name two or more different run folders to compare.")
    out = out or RUNS / "+".join(folder.resolve().name for folder in folders)
    if out.resolve() in places:
        raise InputError(f"{out} is one of the runs to compare. Choose another --out.")
    with ExitStack() as stack:
        opened = [
            stack.enter_context(open_run(folder, "model", create=False)) for folder in folders
        ]
        for run in opened:
            _ensure_analysed(run, settings)
            _report(run, settings)
        runs, combined = compare.by_name(opened), stack.enter_context(open_run(out, "comparison"))
        compare.ensure_comparison(combined, runs, settings)

        def make() -> None:
            compare.gather_tables(combined, runs, settings)
            draw_report(combined)

        return _verdicts(combined, {"report": combined.ensure_derived(make, opened)})


def compare_command(runs: Sequence[Path], out: Path | None, **options: Any) -> Outcome:
    return _compare(runs, out, make_settings(**options))
