"""The `subspan` command. Options and messages only: each command imports its work when it runs."""

import atexit
import functools
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from experiments.console import Outcome
    from experiments.fars.options import Options
    from experiments.tools.steer.options import SteerOptions

VERSION = "0.1.0"
_NEED_NO_FRAMEWORK = ("report", "llm-stimuli", "llm-compare", "sweep")

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(VERSION)
def subspan() -> None:
    """Does this transformer hold this variable in a linear subspace, and does it use it?"""


def command(
    name: str, *options: Decorator, bundle: Callable[[], Callable[..., object]] | None = None
) -> Callable[[Callable[..., "Outcome"]], click.Command]:
    """Register a function that returns an Outcome, with --json and plain errors.

    `bundle` imports a function that checks options and gathers them. The options that the
    registered function does not name go there, and come back as its argument `options`.
    """

    def register(work: Callable[..., "Outcome"]) -> click.Command:
        def call(arguments: dict[str, Any]) -> "Outcome":
            if bundle is None:
                return work(**arguments)
            named = inspect.signature(work).parameters
            rest = {key: value for key, value in arguments.items() if key not in named}
            return work(
                **{key: arguments[key] for key in arguments.keys() - rest}, options=bundle()(**rest)
            )

        @functools.wraps(work)
        def run(as_json: bool, distributed: bool = False, **arguments: Any) -> None:
            from experiments.console import show
            from experiments.language_models.memory import require_room_for_frameworks
            from stats.errors import InputError, is_out_of_memory

            try:
                if name not in _NEED_NO_FRAMEWORK and not arguments.get("activations"):
                    require_room_for_frameworks()
                if distributed and arguments.get("model"):
                    raise click.UsageError("--model runs on one host. Leave out --distributed.")
                if distributed:
                    from experiments.rasp.hosts import on_every_host

                    outcome = on_every_host(lambda: call(arguments), arguments["device"])
                else:
                    outcome = call(arguments)
            except (InputError, OSError) as error:
                raise click.ClickException(str(error)) from error
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise click.ClickException("Out of memory. Finished stages are kept.") from error
            show(outcome, as_json=as_json)
            if outcome.status:
                sys.exit(outcome.status)

        as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        decorated: Callable[..., Any] = run
        for option in reversed([*options, as_json]):
            decorated = option(decorated)
        return subspan.command(name)(decorated)

    return register


def _headers(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict:
    if stray := [column for column in given if "=" not in column]:
        raise click.UsageError(
            f"--column takes NAME=HEADER, such as text=statement, not {stray[0]}.", context
        )
    return dict(column.split("=", 1) for column in given)


def _table_options(names: str) -> tuple[Decorator, ...]:
    """How to read a table whose columns have these `names`."""
    columns = click.option(
        "--column",
        "columns",
        multiple=True,
        callback=_headers,
        metavar="NAME=HEADER",
        help=f"Repeatable. The table's header for {names}.",
    )
    encoding = click.option(
        "--encoding", help="The table's encoding, such as cp1251.  [default: detected]"
    )
    keep = click.option(
        "--keep",
        multiple=True,
        metavar="WHAT",
        help="Repeatable. What is not to be tidied: spaces, characters, case or numbers.",
    )
    return columns, encoding, keep


PATH = click.Path(path_type=Path)
TASK = click.argument("task")
TOKENS = click.argument("tokens", nargs=-1, metavar="[TOKEN]...")
OUT = click.option("--out", type=PATH, help="The run folder.  [default: runs/<task or model>]")
SEED = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="Seeds every random choice."
)
PRESET = click.option("--preset", type=click.Choice(["quick", "paper", "smoke"]), default="quick")
RASP_PRESET = click.option(
    "--preset", type=click.Choice(["quick", "standard", "paper", "smoke"]), default="quick"
)
DEVICE = click.option("--device", default="auto", help="auto, cpu, cuda, or one such as cuda:0.")
DTYPE = click.option(
    "--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"
)
_MODEL_KINDS = "A hub name, NAME@REVISION, or a folder, of a model or a PEFT adapter."
_MODEL_HELP = f"{_MODEL_KINDS}  [default: openai-community/gpt2]"
MODEL = click.option(
    "--model",
    "models",
    callback=lambda context, option, name: (name,) if name else (),
    metavar="TEXT",
    help=_MODEL_HELP,
)
MODELS = click.option("--model", "models", multiple=True, help=f"Repeatable. {_MODEL_HELP}")
INSTANCES = click.option(
    "--instances",
    type=int,
    help="Of each concept in a built-in set.  [default: 3 in TriForm, 6 in matched]",
)
STIMULI = click.option(
    "--stimuli",
    type=PATH,
    help="A built-in set, triform or matched; or a table of concept, instance, form, text and "
    "optionally answer.  [default: triform]",
)
STIMULI_TABLE = _table_options("concept, instance, form, text, answer or domain")
PROTOCOL = click.option(
    "--protocol",
    type=click.Choice(["controlled", "paper"]),
    default="controlled",
    help="controlled runs the paper's protocol and the controls; paper skips the controls.",
)
PAIRS = click.option(
    "--pair",
    "pairs",
    multiple=True,
    metavar="SOURCE-TARGET",
    help="Repeatable. The built-in forms are en, zh, fr, code, math and structured.  [default: "
    "en-math, en-zh, en-code and code-math; in other stimuli, the first form into four others]",
)
JOIN = click.option(
    "--join",
    type=click.Choice(["auto", "space", "none"]),
    default="auto",
    help="What comes between a text and its answer.",
)
LAYERS = click.option(
    "--layers",
    help="The layers to patch and ablate: a comma list, or all. 0 is the first block's output.  "
    "[default: 8, evenly spaced]",
)
DEVICE_MAP = click.option(
    "--device-map",
    type=click.Choice(["auto", "balanced", "balanced_low_0", "sequential"]),
    help="Spreads the model over the GPUs and the CPU.",
)
MODEL_OPTIONS = (
    DEVICE,
    DTYPE,
    click.option("--revision", help="The model's branch, tag or commit on the hub."),
    DEVICE_MAP,
    click.option(
        "--bos",
        type=click.Choice(["tokenizer", "always", "never"]),
        default="tokenizer",
        help="Whether a text starts with the BOS token.",
    ),
    click.option("--chat-template", is_flag=True, help="Make each text a user's turn in a chat."),
    click.option("--suffix", default="", help="Added to every text, so that all end alike."),
)
LLM = (STIMULI, *STIMULI_TABLE, OUT, PRESET, SEED, INSTANCES, *MODEL_OPTIONS)
CHANGES = click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="NAME=VALUE",
    help="Repeatable. Overrides a setting, such as steps, depth, width or learning_rate.",
)
DISTRIBUTED = click.option(
    "--distributed", is_flag=True, help="Join the hosts of a Slurm, MPI or TPU job. Run it on each."
)
RASP = (OUT, RASP_PRESET, SEED, DEVICE, DISTRIBUTED, CHANGES)
PRETRAINED = (
    click.option(
        "--model", help="Study this pretrained model: a hub name, NAME@REVISION, or a folder."
    ),
    click.option(
        "--layers", help="With --model: a comma list, or all.  [default: 3, evenly spaced]"
    ),
    click.option(
        "--shots", type=click.IntRange(0, 100), default=8, help="With --model: worked examples."
    ),
    click.option(
        "--stop-if-unable",
        is_flag=True,
        help="With --model: stop after scoring if it cannot do the task.",
    ),
    DTYPE,
    DEVICE_MAP,
)
_PRETRAINED_OPTIONS = ("model", "layers", "shots", "stop_if_unable", "dtype", "device_map")


def _given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def _overrides(seed: int, changes: tuple[str, ...]) -> dict[str, str]:
    pairs = (change.partition("=") for change in changes)
    named = {name.strip().replace("-", "_"): value for name, _, value in pairs}
    return ({"seed": str(seed)} if _given("seed") else {}) | named


@command(
    "ask",
    click.argument("table", type=PATH),
    click.option("--model", default="openai-community/gpt2", help=_MODEL_KINDS),
    click.option(
        "--at",
        multiple=True,
        metavar="POSITION",
        help="Repeatable: last, mean, changed, or a column whose cells quote a part of the text.  "
        "[default: last and, for pairs, the changed word and some tokens between]",
    ),
    click.option(
        "--parts", default="block", help="A comma list of block, attention, mlp and head."
    ),
    click.option("--layers", help="A comma list, or all.  [default: up to 16, evenly spaced]"),
    *_table_options("text, label, answer, foil, pair or group"),
    JOIN,
    click.option("--match", metavar="COLUMN", help="Draw sources that agree in this column."),
    click.option(
        "--across",
        metavar="COLUMN",
        help="Also fit on each value of this column, and test on each.",
    ),
    click.option("--out", type=PATH, help="The run folder.  [default: runs/<table>-<model>]"),
    PRESET,
    SEED,
    *MODEL_OPTIONS,
)
def ask(
    table: Path,
    model: str,
    at: tuple[str, ...],
    parts: str,
    layers: str | None,
    columns: dict[str, str],
    encoding: str | None,
    keep: tuple[str, ...],
    join: str,
    match: str | None,
    across: str | None,
    out: Path | None,
    preset: str,
    seed: int,
    device: str,
    dtype: str,
    revision: str | None,
    device_map: str | None,
    bos: str,
    chat_template: bool,
    suffix: str,
) -> "Outcome":
    """Ask whether a model holds a variable of your own, and uses it.

    TABLE has the columns text and label. With answer, and optionally foil, pair and group, use is
    tested too.
    """
    from experiments.api.ask import ask
    from experiments.ask.report.sections import short_verdicts
    from experiments.console import Outcome

    result = ask(
        table,
        columns=columns,
        encoding=encoding,
        keep=keep,
        join=join,
        model=model,
        at=at,
        parts=parts,
        layers=layers,
        match=match,
        across=across,
        out=out,
        preset=preset,
        seed=seed,
        device=device,
        dtype=dtype,
        revision=revision,
        device_map=device_map,
        bos=bos,
        chat_template=chat_template,
        suffix=suffix,
    )
    shown = {"Verdicts": short_verdicts(result.verdicts)}
    if "value_verdicts" in result.tables:
        shown["Verdicts by value"] = short_verdicts(result.tables["value_verdicts"])
    return Outcome(shown, {"report": result.report}, answer=result.answer)


def _steering_options() -> Callable[..., "SteerOptions"]:
    from experiments.tools.steer.options import SteerOptions

    return SteerOptions


@command(
    "steer",
    click.argument("run", type=PATH),
    click.option("--toward", required=True, help="The label or concept to steer toward."),
    click.option(
        "--prompt",
        "prompts",
        multiple=True,
        help="Repeatable. A text to continue.  [default: openings of the run's test texts]",
    ),
    click.option("--layer", type=int, help="[default: chosen on the validation texts]"),
    click.option(
        "--at",
        metavar="POSITION",
        help="Where the direction was fitted.  [default: mean if the run has it, and else last]",
    ),
    click.option(
        "--strength",
        "strengths",
        type=float,
        multiple=True,
        help="Repeatable. 1 is the gap between the labels' means, and a negative one steers away.  "
        "[default: 0, ±1, ±2 and ±4]",
    ),
    click.option("--max-new-tokens", type=click.IntRange(1, 4096), default=20),
    click.option("--temperature", type=float, default=0.0, help="0 is greedy decoding."),
    click.option("--model", help="The model to steer.  [default: the one that the run studied]"),
    SEED,
    DEVICE,
    DTYPE,
    DEVICE_MAP,
    bundle=_steering_options,
)
def steer(run: Path, options: "SteerOptions") -> "Outcome":
    """Generate text while pushing the model toward a label, beside a random push.

    RUN is the folder of ask, or of an llm- command.
    """
    from experiments.tools.steer.command import steer_command

    return steer_command(run, options)


@command(
    "compare",
    click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN..."),
    click.option(
        "--at",
        multiple=True,
        metavar="POSITION",
        help="Repeatable.  [default: those that all the runs have, without changed+N]",
    ),
    click.option("--out", type=PATH, help="The comparison's folder.  [default: runs/<runs>]"),
    DEVICE,
    DEVICE_MAP,
)
def compare(
    runs: tuple[Path, ...],
    at: tuple[str, ...],
    out: Path | None,
    device: str,
    device_map: str | None,
) -> "Outcome":
    """Compare what ask found in several models, on one table.

    Give the runs in order, such as that of training or of size. Each is compared with the last.
    """
    from experiments.tools.compare.command import compare_command

    return compare_command(runs, at=at, out=out, device=device, device_map=device_map)


@command("rasp-run", TASK, TOKENS)
def rasp_run(task: str, tokens: tuple[str, ...]) -> "Outcome":
    """Run a task's RASP-L program and show each intermediate.

    TASK is copy, sort, count, dedup or a .py file. Each TOKEN is an input item: a whole number
    from 0, or a name from the file's TOKENS.
    """
    from experiments.rasp.show_program import run_program

    return run_program(task, tokens)


@command("rasp-check", TASK, RASP_PRESET, SEED, CHANGES)
def rasp_check(task: str, preset: str, seed: int, changes: tuple[str, ...]) -> "Outcome":
    """Check a program against its task, and mark the trivial intermediates.

    TASK is copy, sort, count, dedup or a .py file.
    """
    from experiments.rasp.commands.check import check_plan
    from experiments.rasp.plans.plan import make_plan

    return check_plan(make_plan(task, preset, _overrides(seed, changes)))


@command("rasp-train", TASK, *RASP)
def rasp_train(
    task: str, out: Path | None, preset: str, seed: int, device: str, changes: tuple[str, ...]
) -> "Outcome":
    """Train a decoder and score exact match by length.

    TASK is copy, sort, count, dedup or a .py file.
    """
    from experiments.rasp.commands.train import train_task

    return train_task(
        task, preset=preset, overrides=_overrides(seed, changes), device=device, out=out
    )


@command(
    "rasp-compile",
    TASK,
    click.option("--program", help="One of the task file's PROGRAMS.  [default: the first]"),
    click.option("--out", type=PATH, help="The run folder.  [default: runs/<task>-compiled]"),
    SEED,
    DEVICE,
    click.option(
        "--set",
        "changes",
        multiple=True,
        metavar="NAME=VALUE",
        help="Repeatable. Overrides vocab_size, train_length, test_length or a size of the study.",
    ),
)
def rasp_compile(
    task: str,
    program: str | None,
    out: Path | None,
    seed: int,
    device: str,
    changes: tuple[str, ...],
) -> "Outcome":
    """Turn a task's program into the weights of a decoder.

    TASK is copy, sort, count, dedup or a .py file. The other rasp- commands take the folder with
    --out, and study it as they would a trained model.
    """
    from experiments.rasp.commands.train import compile_task

    overrides = _overrides(seed, changes)
    return compile_task(task, program=program, overrides=overrides, device=device, out=out)


@command(
    "rasp-generate",
    TASK,
    TOKENS,
    OUT,
    click.option("--step", type=int, help="A step that training kept.  [default: the last]"),
)
def rasp_generate(
    task: str, tokens: tuple[str, ...], out: Path | None, step: int | None
) -> "Outcome":
    """Show what a trained decoder writes for one input, beside the right answer.

    TASK is copy, sort, count, dedup or a .py file, and rasp-train must have been run on it. Each
    TOKEN is an input item: a whole number from 0, or a name from the file's TOKENS.
    """
    from experiments.rasp.commands.generate import generate_command

    return generate_command(task, tokens, out=out, step=step)


def _analysis_command(name: str, steps: tuple[str, ...], summary: str) -> None:
    def analyse(
        task: str,
        out: Path | None,
        preset: str,
        seed: int,
        device: str,
        changes: tuple[str, ...],
        model: str | None,
        layers: str | None,
        shots: int,
        stop_if_unable: bool,
        dtype: str,
        device_map: str | None,
    ) -> "Outcome":
        overrides = _overrides(seed, changes)
        if model:
            from experiments.language_models.loading import Loading
            from experiments.rasp.commands.pretrained import pretrained_command

            return pretrained_command(
                task,
                steps,
                model=model,
                preset=preset,
                overrides=overrides,
                layers=layers,
                shots=shots,
                stop_if_unable=stop_if_unable,
                loading=Loading(device=device, dtype=dtype, device_map=device_map),
                out=out,
            )
        if stray := [option for option in _PRETRAINED_OPTIONS if _given(option)]:
            raise click.UsageError(f"--{stray[0].replace('_', '-')} goes with --model NAME.")
        from experiments.rasp.commands.study import analyse_command

        return analyse_command(
            task,
            steps,
            preset=preset,
            overrides=overrides,
            model_given=_given("preset") or _given("seed"),
            device=device,
            out=out,
        )

    analyse.__doc__ = f"""{summary}

    TASK is copy, sort, count, dedup or a .py file. Without --preset or --seed, a model that is
    already in the run folder is used as it was trained.
    """
    command(name, TASK, *RASP, *PRETRAINED)(analyse)


_analysis_command(
    "rasp-probe", ("probe",), "Probe every layer for each of the program's intermediates."
)
_analysis_command(
    "rasp-erase",
    ("probe", "erase"),
    "Erase each intermediate, and score exact match beside random erasures.",
)
_analysis_command(
    "rasp-interchange",
    ("probe", "interchange"),
    "Swap each intermediate between two inputs, and see if the model does as the program does.",
)


@command(
    "rasp-study",
    click.argument("tasks", nargs=-1, metavar="[TASK]..."),
    *RASP,
    click.option(
        "--seeds", type=click.IntRange(1, 100), default=1, help="Repeats, from --seed upward."
    ),
    click.option(
        "--positive-control",
        is_flag=True,
        help="Also study the compiled program, and show its verdicts beside the trained model's.",
    ),
)
def rasp_study(
    tasks: tuple[str, ...],
    out: Path | None,
    preset: str,
    seed: int,
    device: str,
    changes: tuple[str, ...],
    seeds: int,
    positive_control: bool,
) -> "Outcome":
    """Check, train, probe, erase and swap, with a verdict on each intermediate.

    Each TASK is copy, sort, count, dedup or a .py file; by default, those four. Several tasks or
    seeds each get a run folder (under --out, if given), and one report gathers them.
    """
    from experiments.rasp.commands.study import study_command

    return study_command(
        tasks,
        preset=preset,
        overrides=_overrides(seed, changes),
        seeds=seeds,
        positive_control=positive_control,
        device=device,
        out=out,
    )


@command(
    "rasp-compare",
    TASK,
    click.option(
        "--rival",
        "rivals",
        multiple=True,
        type=PATH,
        help="Repeatable. Another task file, whose programs join the comparison.",
    ),
    *RASP,
)
def rasp_compare(
    task: str,
    rivals: tuple[Path, ...],
    out: Path | None,
    preset: str,
    seed: int,
    device: str,
    changes: tuple[str, ...],
) -> "Outcome":
    """Find which of several programs for one task a model follows.

    TASK is a .py file with PROGRAMS, or any task with --rival. Without --preset or --seed, a model
    that is already in the run folder is used as it was made.
    """
    from experiments.rasp.commands.compare import compare_command

    return compare_command(
        task,
        rivals,
        preset=preset,
        overrides=_overrides(seed, changes),
        model_given=_given("preset") or _given("seed"),
        device=device,
        out=out,
    )


def _fars_options() -> Callable[..., "Options"]:
    from experiments.fars.options import make_options

    return make_options


@command(
    "llm-stimuli",
    click.option("--out", type=PATH, help="The CSV file to write.  [default: triform.csv]"),
    STIMULI,
    *STIMULI_TABLE,
    INSTANCES,
    SEED,
    bundle=_fars_options,
)
def llm_stimuli(options: "Options", out: Path | None) -> "Outcome":
    """Export a built-in set, or audit any stimuli.

    --stimuli without --out audits what it names. Otherwise the built-in set is exported.
    """
    from experiments.fars.stimuli_command import audit_stimuli, export_stimuli

    if options.stimuli is not None and out is None:
        return audit_stimuli(options)
    if not options.built_in:
        raise click.UsageError("--out exports a built-in set. An audit writes nothing.")
    return export_stimuli(options, out or Path("triform.csv"))


@command("llm-extract", MODEL, *LLM, bundle=_fars_options)
def llm_extract(options: "Options", out: Path | None) -> "Outcome":
    """Save each layer's last-token activations."""
    from experiments.fars.commands import extract_command

    return extract_command(options, out)


@command(
    "llm-analyze",
    MODEL,
    click.option(
        "--activations",
        type=PATH,
        help="In place of a model: [row, layer, width], or one array a layer, in npy, npz or "
        "safetensors.",
    ),
    click.option("--untrained", type=PATH, help="The same from an untrained model, as a control."),
    PROTOCOL,
    *LLM,
    bundle=_fars_options,
)
def llm_analyze(
    options: "Options", activations: Path | None, untrained: Path | None, out: Path | None
) -> "Outcome":
    """Measure the geometry and find the concept subspace."""
    from experiments.fars.commands import analyze_arrays_command, analyze_command

    if activations is None:
        if untrained:
            raise click.ClickException(
                "--untrained goes with --activations. A model's control is made for you."
            )
        return analyze_command(options, out)
    if _given("models") or options.form.suffix or options.form.chat_template:
        raise click.ClickException("--activations takes the place of a model, and of its options.")
    return analyze_arrays_command(activations, untrained, options, out)


@command("llm-patch", MODEL, JOIN, PAIRS, LAYERS, PROTOCOL, *LLM, bundle=_fars_options)
def llm_patch(options: "Options", out: Path | None) -> "Outcome":
    """Patch activations from one form into another, and ablate."""
    from experiments.fars.commands import patch_command

    return patch_command(options, out)


@command("llm-study", MODELS, JOIN, PAIRS, LAYERS, PROTOCOL, *LLM, bundle=_fars_options)
def llm_study(options: "Options", out: Path | None) -> "Outcome":
    """Run the whole FARS study, with a verdict on each claim.

    Several models each get a run folder (under --out, if given), and one report compares them.
    """
    from experiments.fars.commands import study_command

    return study_command(options, out)


@command(
    "llm-compare",
    click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN..."),
    click.option("--out", type=PATH, help="The comparison's folder.  [default: runs/<models>]"),
    click.option(
        "--stimuli", type=PATH, help="Refuses a run that was not made from these stimuli."
    ),
    *STIMULI_TABLE,
    PROTOCOL,
    PRESET,
    SEED,
    bundle=_fars_options,
)
def llm_compare(runs: tuple[Path, ...], options: "Options", out: Path | None) -> "Outcome":
    """Align the subspaces of two or more run folders."""
    from experiments.fars.commands import compare_command

    return compare_command(runs, options, out)


@command("report", click.argument("run", type=PATH))
def report(run: Path) -> "Outcome":
    """Redraw a run folder's figures and report from its tables."""
    from experiments.tools.redraw import redraw

    return redraw(run)


def _check_arguments(arguments: Sequence[str]) -> None:
    name, *rest = arguments
    try:
        subspan.commands[name].make_context(name, rest)
    except click.UsageError as error:
        raise click.ClickException(f"In the sweep's {name}: {error.format_message()}") from error


@command(
    "sweep",
    click.argument("file", type=PATH),
    click.option("--out", type=PATH, help="The sweep's folder.  [default: runs/<file's name>]"),
)
def sweep(file: Path, out: Path | None) -> "Outcome":
    """Run a TOML grid of tasks, seeds or models, here or on Slurm.

    Finished runs are skipped, and a failed one stops no other. Slurm needs the cluster extra.
    """
    from experiments.tools.sweep.command import sweep_command

    return sweep_command(file, out, _check_arguments)


@command(
    "calibrate",
    click.option(
        "--only",
        multiple=True,
        metavar="STUDY",
        help="Repeatable: rasp, ask or fars.  [default: all]",
    ),
    SEED,
    click.option("--seeds", type=click.IntRange(1, 1000), default=20, help="From --seed upward."),
    click.option("--out", type=PATH, help="The run folder.  [default: runs/calibration]"),
)
def calibrate(only: tuple[str, ...], seed: int, seeds: int, out: Path | None) -> "Outcome":
    """Measure how often the verdicts err, on models whose truth is known."""
    from experiments.tools.calibrate.command import calibrate_command

    return calibrate_command(only, seed=seed, seeds=seeds, out=out)


@command(
    "bench",
    click.option(
        "--only",
        multiple=True,
        metavar="WORK",
        help="Repeatable: patching, extraction, single_edits, steering, swap_map, heads, rsa, "
        "ridge, probes, training or labels. By default only on a CPU: learned, analysis, "
        "llm_patch, llm_study, rasp_probe, rasp_interchange, ask_200, ask_2000 and ask_20000. By "
        "default only on a GPU: study, ask and paper_training.",
    ),
    click.option(
        "--repeats",
        type=click.IntRange(1, 100),
        help="[default: 3; 7 for the shortest work, and 1 for work of minutes]",
    ),
    click.option("--out", type=PATH, help="The run folder.  [default: runs/bench]"),
    click.option("--preset", type=click.Choice(["quick", "smoke"]), default="quick"),
    click.option(
        "--model",
        help="To patch and extract from.  [default: GPT-2; on a GPU, with random weights]",
    ),
    DEVICE,
    SEED,
)
def bench(
    only: tuple[str, ...],
    repeats: int | None,
    out: Path | None,
    preset: str,
    model: str | None,
    device: str,
    seed: int,
) -> "Outcome":
    """Time subspan beside other tools, and check that the answers agree.

    The peers come from the bench extra. One that is not installed is left out.
    """
    from experiments.tools.bench.command import bench_command

    return bench_command(
        only, preset=preset, device=device, repeats=repeats, seed=seed, model=model, out=out
    )


@command(
    "gpu-check",
    click.option(
        "--minutes",
        type=click.FloatRange(0, 1440, min_open=True),
        default=9,
        help="The length of one turn.",
    ),
    click.option("--out", type=PATH, help="The run folder.  [default: runs/gpu-check]"),
    click.option("--preset", type=click.Choice(["paper", "smoke"]), default="paper"),
    click.option("--device", default="cuda", help="cuda, one such as cuda:0, or cpu."),
)
def gpu_check(minutes: float, out: Path | None, preset: str, device: str) -> "Outcome":
    """Run the GPU tests, the benchmark and the paper presets, with no download.

    One call takes one turn, and ends with the status 3 if there is more to do. make gpu-check
    repeats it until the table is written.
    """
    from experiments.tools.bench.gpu_check import gpu_check_command

    return gpu_check_command(preset=preset, device=device, minutes=minutes, out=out)


def main() -> None:
    # The frameworks make millions of objects as they import, and each collection visits them all.
    gc.set_threshold(200_000, 20, 50)
    atexit.register(gc.freeze)  # the collections at exit would take two seconds
    # The libraries' own bars and advice would bury a one-line error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # JAX would take three quarters of a GPU that PyTorch may need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Otherwise each batch's logits cost PyTorch thousands of page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        subspan.main(prog_name="subspan", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        click.echo(f"Error: {error.format_message()}", err=True)
        if isinstance(error, click.UsageError) and error.ctx:
            click.echo(f"See '{error.ctx.command_path} --help'.", err=True)
        sys.exit(2)
    except click.Abort:
        click.echo("Interrupted. Run the same command to carry on.", err=True)
        sys.exit(130)


if __name__ == "__main__":
    main()
