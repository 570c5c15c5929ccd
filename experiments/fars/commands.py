"""The `llm-` commands: which stages each needs, and what it prints."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from experiments.console import Outcome, note
from experiments.fars.built_in import MATCHED
from experiments.fars.design import Design
from experiments.fars.forewarning import forewarn
from experiments.fars.geometry.analysis import check_analysis_size, sharing_cores
from experiments.fars.options import Options, load_design
from experiments.fars.report import terminal, views
from experiments.fars.report.sections import PRESENTATION
from experiments.fars.settings import Settings, make_settings
from experiments.fars.stages import array_stages, compare
from experiments.fars.stages.derived import ensure_report
from experiments.fars.stages.user_arrays import UserArrays
from experiments.report.presentation import opening_of, outcome_of
from experiments.report.wording import counted
from experiments.run_folder.folder import RUNS, RunFolder, open_run, slug
from experiments.run_folder.manifest import Record
from experiments.study import Study
from experiments.workers import starting_workers
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.stimuli.stimulus import digest
from stats.errors import InputError

if TYPE_CHECKING:
    from experiments.fars.stages.model_stages import ModelStages


def _stages(model: str, options: Options, design: Design) -> "ModelStages":
    # It loads PyTorch, which analysing saved activations does not need.
    from experiments.fars.stages.model_stages import ModelStages

    return ModelStages(model, options, design)


def _analysable(models: Sequence[str], options: Options) -> list["ModelStages"]:
    """All are checked first: a misspelt fifth model should not surface after four studies."""
    design = load_design(options)
    check_analysis_size(design)
    prepared = [_stages(model, options, design) for model in models]
    check_analysis_size(design, max(stages.values_a_row for stages in prepared))
    return prepared


def _folder_name(model: str) -> str:
    return slug(Path(model).resolve().name)


def default_folder(name: str, options: Options) -> Path:
    """A model is often studied on both built-in sets, so each has a folder."""
    return RUNS / (f"{name}-matched" if options.built_in is MATCHED else name)


def _preset(runs: Sequence[RunFolder], options: Options) -> str:
    """Commands with different presets may fill one folder, and one smoke stage makes it rough."""
    stages = [stage["settings"] for run in runs for stage in run.finished.values()]
    resamples = [settings["resamples"] for settings in stages if "resamples" in settings]
    if make_settings("smoke").resamples in (resamples or [options.settings.resamples]):
        return "smoke"
    # The other two have the same sizes, and differ in their precision on a GPU.
    return "paper" if options.preset == "paper" else "quick"


def _stimuli_name(options: Options) -> str:
    if options.built_in:
        return f"{options.built_in.title} (built in)"
    if isinstance(options.stimuli, str | PathLike):
        return Path(options.stimuli).name
    return "a table given in Python"


def _describe(run: RunFolder, options: Options, activations: Path | None = None) -> None:
    source = _stimuli_name(options)
    if activations:
        source = f"{activations.name}, with {source}"
    _, depth, width = run.finished["extract"]["details"]["shape"]
    saved = f"{counted(depth, 'layer')} of width {width}"
    run.describe({"activations": saved, "input": source, "preset": _preset([run], options)})


def _verdicts(run: RunFolder) -> Outcome:
    return outcome_of(run, PRESENTATION, *terminal.verdicts(run.tables()))


def _forewarn(run: RunFolder, design: Design, settings: Settings) -> None:
    if settings.controlled and "spelling" not in run.finished:
        forewarn(design)


@contextmanager
def _filled(
    stages: "ModelStages", out: Path | None, *, analyse: bool = False, patch: Sequence[str] = ()
) -> Iterator[RunFolder]:
    """The model's folder, after extraction and what else is asked. `patch` has the target forms."""
    folder = out or default_folder(_folder_name(stages.source.name), stages.options)
    with open_run(folder, "model") as run, ExitStack() as until_reported:
        if analyse:
            stages.expect_analysis(run)
        if analyse or patch:
            _forewarn(run, stages.design, stages.settings)
        if patch:
            stages.expect_patching()
        stages.extract(run)
        if patch:
            stages.intervene(run, patch)
        if analyse:
            stages.extract_untrained(run)
            until_reported.enter_context(sharing_cores(stages.design, stages.values_a_row))
            array_stages.ensure_analysis(run, stages.settings)
        _describe(run, stages.options)
        yield run


def extract_command(options: Options, out: Path | None) -> Outcome:
    stages = _stages(options.model_names[0], options, load_design(options))
    with _filled(stages, out) as run:
        paths = {"activations": run.path / array_stages.ARRAYS["trained"]}
        paths["report"] = ensure_report(run, stages.settings)
        shown = {"Stimuli": views.forms(run.table("stimuli"))}
        return Outcome(shown, paths, answer=opening_of(run, PRESENTATION).answer)


def _import_ahead() -> None:
    """To call this, a worker must import the analysis and the figures too."""
    import sklearn.manifold  # noqa: F401

    gc.freeze()  # or each collection, and the exit, would walk through all those modules


def _analyze_arrays(
    activations: Path, untrained: Path | None, options: Options, out: Path | None
) -> Outcome:
    if options.models or options.suffix or options.chat_template:
        raise InputError("--activations takes the place of a model, and of its options.")
    settings, design = options.settings, load_design(options)
    check_analysis_size(design)
    arrays = UserArrays(activations, untrained, design)
    values_a_row, folder = math.prod(arrays.shape[1:]), out or RUNS / slug(arrays.name)
    check_analysis_size(design, values_a_row)
    with open_run(folder, "model") as run, sharing_cores(design, values_a_row):
        with starting_workers(None if "analyze" in run.finished else _import_ahead):
            _forewarn(run, design, settings)
            held = arrays.store(run, settings)
        array_stages.ensure_analysis(run, settings, held)
        _describe(run, options, activations)
        ensure_report(run, settings)
        return _verdicts(run)


def analyze_command(
    activations: Path | None, untrained: Path | None, options: Options, out: Path | None
) -> Outcome:
    if activations:
        return _analyze_arrays(activations, untrained, options, out)
    if untrained:
        raise InputError("--untrained goes with --activations. A model's control is made for you.")
    (stages,) = _analysable(options.model_names[:1], options)
    with _filled(stages, out, analyse=True) as run:
        ensure_report(run, stages.settings)
        return _verdicts(run)


def patch_command(options: Options, out: Path | None) -> Outcome:
    stages = _stages(options.model_names[0], options, load_design(options))
    if not stages.pairs:
        raise InputError("Patching needs two forms, and the stimuli have only one.")
    with _filled(stages, out, patch=stages.targets) as run:
        ensure_report(run, stages.settings)
        patched = {
            pair: path
            for pair in stages.pairs
            if (path := run.finished[array_stages.stage_name("patch", pair)]["details"].get("path"))
        }
        return outcome_of(run, PRESENTATION, *terminal.patches(run.tables(), patched))


def run_study(stages: "ModelStages", folder: Path) -> Outcome:
    note(f"Studying {stages.source.name} in {folder}")
    with _filled(stages, folder, analyse=True, patch=stages.design.forms) as run:
        ensure_report(run, stages.settings)
        return _verdicts(run)


def study_command(options: Options, out: Path | None) -> Outcome:
    models = list(dict.fromkeys(options.model_names))
    names = [_folder_name(model) for model in models]
    if len(set(names)) < len(names):
        names = [slug(model) for model in models]
    folders = [out / name if out else default_folder(name, options) for name in names]
    if out and len(models) == 1:
        folders = [out]
    prepared = _analysable(models, options)
    if out and len(models) > 1:
        with open_run(out, "comparison"):
            pass
    for stages, folder in zip(prepared, folders, strict=True):
        outcome = run_study(stages, folder)
    return compare_command(folders, options, out) if len(models) > 1 else outcome


def _settings_of(analysis: Record) -> Settings:
    recorded = dict(analysis["settings"])
    recorded.pop("constant_layers", None)
    return Settings(seed=analysis["seed"], **recorded)


def _ensure_analysed(run: RunFolder, options: Options) -> None:
    settings = options.settings
    if "extract" not in run.finished:
        raise InputError(f"{run.path} holds no activations. Run llm-extract with --out {run.path}.")
    extraction, analysis = run.finished["extract"], run.finished.get("analyze")
    if analysis and (not settings.controlled or analysis["settings"]["protocol"] == "controlled"):
        if "analyze" in run.outdated and not run.read_only:
            array_stages.ensure_analysis(run, _settings_of(analysis))
        else:
            note(f"Reusing the analysis in {run.path}")
        return
    design, recorded = array_stages.design(run), extraction["settings"]
    values_a_row = math.prod(extraction["details"]["shape"][1:])
    check_analysis_size(design, values_a_row)
    if "source" not in recorded:  # or there is no model to load by name
        written = {name: recorded[name] for name in vars(PLAIN)}
        options = replace(options, seed=extraction["seed"], dtype=recorded["dtype"], **written)
        options.instances = recorded["instances"]  # even if the run's stimuli were a table
        stages = _stages(recorded["model"], options, design)
        stages.extract(run)
        stages.extract_untrained(run)
    with sharing_cores(design, values_a_row):
        array_stages.ensure_analysis(run, options.settings)


def _require_stimuli(run: RunFolder, options: Options) -> None:
    if options.built_in:  # of the size that the run has
        options = replace(options, instances=int(array_stages.design(run).instance.max()) + 1)
    extracted = run.finished.get("extract", {}).get("inputs", {})
    if extracted.get("stimuli") != digest(load_design(options).stimuli):
        raise InputError(f"{run.path} was not made from {options.stimuli}.")


def compare_command(folders: Sequence[Path], options: Options, out: Path | None) -> Outcome:
    settings = options.settings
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
        if options.stimuli is not None:
            for run in opened:
                _require_stimuli(run, options)
        for run in opened:
            earlier = run.finished.get("analyze")
            _ensure_analysed(run, options)
            if run.finished["analyze"] != earlier:
                run.describe({"preset": _preset([run], options)})
            ensure_report(run, settings)
        runs, combined = compare.by_name(opened), stack.enter_context(open_run(out, "comparison"))
        compare.ensure_comparison(combined, runs, settings)
        sources = dict.fromkeys(run.about.get("input", "not recorded") for run in opened)
        preset = _preset([combined, *opened], options)
        combined.describe({"input": "; ".join(sources), "preset": preset})
        derive = partial(compare.gathered, combined, runs, settings)
        Study(combined).ensure_report(PRESENTATION, derive, opened)
        return _verdicts(combined)
