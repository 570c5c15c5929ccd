"""The `subspan` command: its options and their help. A command's work is imported when it runs."""

import atexit
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click
from click import Choice, IntRange, argument, option

if TYPE_CHECKING:
    from experiments.console import Outcome

VERSION = "0.1.0"
_OBJECTS_A_COLLECTION = 200_000
_NEED_NO_FRAMEWORK = ("report", "llm-stimuli", "llm-compare", "sweep")

Option = Callable[[Any], Any]
Work = Callable[..., "Outcome"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(VERSION)
def subspan() -> None:
    """Does this transformer hold this variable in a linear subspace, and does it use it?"""


def _run(name: str, work: Work, as_json: bool, distributed: bool = False, **arguments: Any) -> None:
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

            outcome = on_every_host(partial(work, **arguments), arguments["device"])
        else:
            outcome = work(**arguments)
    except (InputError, OSError) as error:
        raise click.ClickException(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise click.ClickException("Out of memory. Finished stages are kept.") from error
    show(outcome, as_json=as_json)
    if outcome.status:
        sys.exit(outcome.status)


def command(name: str, work: Work, help: str, *options: Option) -> None:
    """Register a command, with --json and plain errors. `work` gets each option by its name."""
    registered = click.Command(name, callback=partial(_run, name, work), help=help)
    as_json = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    for add_to in (*options, as_json):
        add_to(registered)
    subspan.add_command(registered)


def _call(function: str, bundle: str | None = None, /, **arguments: Any) -> "Outcome":
    """Import `module:function` from `experiments`, and call it. The arguments that it does not
    name go to the class `bundle`, which checks them and is passed as `options`."""
    work = resolve_name(f"experiments.{function}")
    if gc.get_threshold()[0] == _OBJECTS_A_COLLECTION:  # the process is ours
        gc.freeze()  # what was imported stays, so freeing a model need not visit it
    if bundle is None:
        return work(**arguments)
    own = arguments.keys() & inspect.signature(work).parameters.keys()
    named = {name: arguments.pop(name) for name in own}
    return work(**named, options=resolve_name(f"experiments.{bundle}")(**arguments))


def _given(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE


def _headers(context: click.Context, _: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    if stray := [column for column in given if "=" not in column]:
        raise click.UsageError(
            f"--column takes NAME=HEADER, such as text=statement, not {stray[0]}.", context
        )
    return dict(column.split("=", 1) for column in given)


repeatable = partial(option, multiple=True)
at = partial(repeatable, "--at", metavar="POSITION")
changes = partial(repeatable, "--set", "changes", metavar="NAME=VALUE")
PATH = click.Path(path_type=Path)


def out(default: str, what: str = "The run folder") -> Option:
    return option("--out", type=PATH, help=f"{what}.  [default: {default}]")


def preset(*names: str) -> Option:
    return option("--preset", type=Choice(names), default=names[0])


def table(columns: str) -> tuple[Option, ...]:
    """How to read a table that has these `columns`."""
    return (
        repeatable(
            "--column",
            "columns",
            callback=_headers,
            metavar="NAME=HEADER",
            help=f"Repeatable. The table's header for {columns}.",
        ),
        option("--encoding", help="The table's encoding, such as cp1251.  [default: detected]"),
        repeatable(
            "--keep",
            metavar="WHAT",
            help="Repeatable. What is not to be tidied: spaces, characters, case or numbers.",
        ),
    )


RUNS = argument("folders", nargs=-1, required=True, type=PATH, metavar="RUN...")
OUT = out("runs/<task or model>")
PRESET = preset("quick", "paper", "smoke")
SEED = option("--seed", type=IntRange(0, 2**31 - 1), default=0, help="Seeds every random choice.")
DEVICE = option("--device", default="auto", help="auto, cpu, cuda, or one such as cuda:0.")
DTYPE = option("--dtype", type=Choice(["auto", "float32", "bfloat16", "float16"]), default="auto")
DEVICE_MAP = option(
    "--device-map",
    type=Choice(["auto", "balanced", "balanced_low_0", "sequential"]),
    help="Spreads the model over the GPUs and the CPU.",
)
JOIN = option(
    "--join",
    type=Choice(["auto", "space", "none"]),
    default="auto",
    help="What comes between a text and its answer.",
)
MODEL_OPTIONS = (
    DEVICE,
    DTYPE,
    option("--revision", help="The model's branch, tag or commit on the hub."),
    DEVICE_MAP,
    option(
        "--bos",
        type=Choice(["tokenizer", "always", "never"]),
        default="tokenizer",
        help="Whether a text starts with the BOS token.",
    ),
    option("--chat-template", is_flag=True, help="Make each text a user's turn in a chat."),
    option("--suffix", default="", help="Added to every text, so that all end alike."),
)
_MODEL_KINDS = "A hub name, NAME@REVISION, or a folder, of a model or a PEFT adapter."

# A variable of the user's own

command(
    "ask",
    partial(_call, "api.ask:ask_command"),
    """Ask whether a model holds a variable of your own, and uses it.

    TABLE has the columns text and label. With answer, and optionally foil, pair and group, use is
    tested too. With --program, it needs only text and the columns that the program reads.""",
    argument("table", type=PATH),
    option(
        "--program",
        type=PATH,
        help="A Python file with program(row). Its named variables are tested in place of a label.",
    ),
    option(
        "--direction",
        type=PATH,
        help="Judge this in place of the label's own subspace: another run folder, an SAELens "
        "folder, or a .npy, .safetensors or .gguf file.",
    ),
    option(
        "--features",
        help="Of an SAELens folder: a comma list, such as 12,80.  [default: the best few]",
    ),
    option(
        "--model",
        default="openai-community/gpt2",
        help=f"{_MODEL_KINDS} Or the run folder of a RASP-L decoder.",
    ),
    option(
        "--kind",
        help="category, number or circle.  [default: category, or number if the labels are "
        "numbers and too many to be categories]",
    ),
    option("--period", type=float, help="Of a circle whose labels are numbers, such as 24."),
    option("--order", help="A comma list of the labels of a circle or a number, in their order."),
    at(
        help="Repeatable: last, mean, all, changed, or a column whose cells quote the text.  "
        "[default: last and, for pairs, the changed word and some tokens between]"
    ),
    option("--parts", help="A comma list of block, attention, mlp and head.  [default: block]"),
    option("--layers", help="A comma list, or all.  [default: up to 16, evenly spaced]"),
    *table(
        "text, label, answer, foil, pair, group, answers, foils, messages, source or source_label"
    ),
    JOIN,
    option("--match", metavar="COLUMN", help="Draw sources that agree in this column."),
    option(
        "--across",
        metavar="COLUMN",
        help="Also fit on each value of this column, and test on each.",
    ),
    option(
        "--exhaustive",
        is_flag=True,
        help="Run every edit at every layer in place of estimates, and refine learned subspaces.",
    ),
    out("runs/<table>-<model>"),
    PRESET,
    SEED,
    *MODEL_OPTIONS,
)
command(
    "steer",
    partial(_call, "tools.steer.command:steer_command", "tools.steer.options:SteerOptions"),
    """Generate text while pushing the model toward a label, beside a random push.

    RUN is the folder of ask, or of an llm- command.""",
    argument("folder", type=PATH, metavar="RUN"),
    option("--toward", required=True, help="The label or concept to steer toward."),
    repeatable(
        "--prompt",
        "prompts",
        help="Repeatable. A text to continue.  [default: openings of the run's test texts]",
    ),
    option("--layer", type=int, help="[default: chosen on the validation texts]"),
    at(
        multiple=False,
        help="Where the direction was fitted.  [default: mean if the run has it, and else last]",
    ),
    repeatable(
        "--strength",
        "strengths",
        type=float,
        help="Repeatable. 1 is the gap between the labels' means, and a negative one steers away.  "
        "[default: 0, ±1, ±2 and ±4]",
    ),
    option("--max-new-tokens", type=IntRange(1, 4096), default=20),
    option("--temperature", type=float, default=0.0, help="0 is greedy decoding."),
    option("--model", help="The model to steer.  [default: the one that the run studied]"),
    option(
        "--export",
        type=PATH,
        help="Also write the vector of strength 1: a .gguf control vector, or a .safetensors file.",
    ),
    SEED,
    DEVICE,
    DTYPE,
    DEVICE_MAP,
)
command(
    "compare",
    partial(_call, "tools.compare.command:compare_command"),
    """Compare what ask found in several models, on one table.

    Give the runs in order, such as that of training or of size. Each is compared with the last.""",
    RUNS,
    at(help="Repeatable.  [default: those that all the runs have, without changed+N]"),
    out("runs/<runs>", "The comparison's folder"),
    DEVICE,
    DEVICE_MAP,
)

# RASP-L programs

_TASK = "TASK is copy, sort, count, dedup or a .py file"
_TOKEN = "Each TOKEN is an input item: a whole number from 0, or a name from the file's TOKENS."
TASK = argument("task")
TOKENS = argument("tokens", nargs=-1, metavar="[TOKEN]...")
RASP_PRESET = preset("quick", "standard", "paper", "smoke")
CHANGES = changes(
    help="Repeatable. Overrides a setting, such as steps, depth, width or learning_rate."
)
DISTRIBUTED = option(
    "--distributed", is_flag=True, help="Join the hosts of a Slurm, MPI or TPU job. Run it on each."
)
RASP = (OUT, RASP_PRESET, SEED, DEVICE, DISTRIBUTED, CHANGES)


def _rasp(function: str, seed: int, changes: Sequence[str], **arguments: Any) -> "Outcome":
    pairs = (change.partition("=") for change in changes)
    named = {name.strip().replace("-", "_"): value for name, _, value in pairs}
    arguments["overrides"] = ({"seed": str(seed)} if _given("seed") else {}) | named
    arguments["model_given"] = _given("preset") or _given("seed")
    return _call(f"rasp.commands.{function}", "rasp.commands.options:Options", **arguments)


def _analyse(**arguments: Any) -> "Outcome":
    if arguments["model"]:
        return _rasp("pretrained:pretrained_command", **arguments)
    for name in ("model", "layers", "shots", "stop_if_unable", "dtype", "device_map"):
        if _given(name):
            raise click.UsageError(f"--{name.replace('_', '-')} goes with --model NAME.")
        del arguments[name]
    return _rasp("study:analyse_command", **arguments)


def _analysis_command(step: str, summary: str) -> None:
    command(
        f"rasp-{step}",
        partial(_analyse, steps=["probe"] if step == "probe" else ["probe", step]),
        f"{summary}\n\n{_TASK}. Without --preset or --seed, a model that is already in the run "
        "folder is used as it was trained.",
        TASK,
        *RASP,
        option(
            "--model", help="Study this pretrained model: a hub name, NAME@REVISION, or a folder."
        ),
        option("--layers", help="With --model: a comma list, or all.  [default: 3, evenly spaced]"),
        option("--shots", type=IntRange(0, 100), default=8, help="With --model: worked examples."),
        option(
            "--stop-if-unable",
            is_flag=True,
            help="With --model: stop after scoring if it cannot do the task.",
        ),
        DTYPE,
        DEVICE_MAP,
    )


command(
    "rasp-run",
    partial(_call, "rasp.show_program:run_program"),
    f"Run a task's RASP-L program and show each intermediate.\n\n{_TASK}. {_TOKEN}",
    TASK,
    TOKENS,
)
command(
    "rasp-check",
    partial(_rasp, "check:check_command"),
    f"Check a program against its task, and mark the trivial intermediates.\n\n{_TASK}.",
    TASK,
    RASP_PRESET,
    SEED,
    CHANGES,
)
command(
    "rasp-train",
    partial(_rasp, "study:train_command"),
    f"Train a decoder and score exact match by length.\n\n{_TASK}.",
    TASK,
    *RASP,
)
command(
    "rasp-compile",
    partial(_rasp, "study:compile_command"),
    f"Turn a task's program into the weights of a decoder.\n\n{_TASK}. The other rasp- commands "
    "take the folder with --out, and study it as they would a trained model.",
    TASK,
    option("--program", help="One of the task file's PROGRAMS.  [default: the first]"),
    out("runs/<task>-compiled"),
    SEED,
    DEVICE,
    changes(
        help="Repeatable. Overrides vocab_size, train_length, test_length or a size of the study."
    ),
)
command(
    "rasp-generate",
    partial(_call, "rasp.commands.generate:generate_command"),
    "Show what a trained decoder writes for one input, beside the right answer.\n\n"
    f"{_TASK}, and rasp-train must have been run on it. {_TOKEN}",
    TASK,
    TOKENS,
    OUT,
    option("--step", type=int, help="A step that training kept.  [default: the last]"),
)
_analysis_command("probe", "Probe every layer for each of the program's intermediates.")
_analysis_command("erase", "Erase each intermediate, and score exact match beside random erasures.")
_analysis_command(
    "interchange",
    "Swap each intermediate between two inputs, and see if the model does as the program does.",
)
command(
    "rasp-study",
    partial(_rasp, "study:study_command"),
    "Check, train, probe, erase and swap, with a verdict on each intermediate.\n\n"
    f"Each {_TASK}; by default, those four. Several tasks or seeds each get a run folder (under "
    "--out, if given), and one report gathers them.",
    argument("tasks", nargs=-1, metavar="[TASK]..."),
    *RASP,
    option("--seeds", type=IntRange(1, 100), default=1, help="Repeats, from --seed upward."),
    option(
        "--positive-control",
        is_flag=True,
        help="Also study the compiled program, and show its verdicts beside the trained model's.",
    ),
)
command(
    "rasp-compare",
    partial(_rasp, "compare:compare_command"),
    """Find which of several programs for one task a model follows.

    TASK is a .py file with PROGRAMS, or any task with --rival. Without --preset or --seed, a model
    that is already in the run folder is used as it was made.""",
    TASK,
    repeatable(
        "--rival",
        "rivals",
        type=PATH,
        help="Repeatable. Another task file, whose programs join the comparison.",
    ),
    *RASP,
)

# The FARS study

_MODEL_HELP = f"{_MODEL_KINDS}  [default: openai-community/gpt2]"
MODEL = option(
    "--model",
    "models",
    callback=lambda context, option, name: (name,) if name else (),
    metavar="TEXT",
    help=_MODEL_HELP,
)
INSTANCES = option(
    "--instances",
    type=int,
    help="Of each concept in a built-in set.  [default: 3 in TriForm, 6 in matched]",
)
STIMULI = option(
    "--stimuli",
    type=PATH,
    help="A built-in set, triform or matched; or a table of concept, instance, form, text and "
    "optionally answer.  [default: triform]",
)
STIMULI_TABLE = table("concept, instance, form, text, answer or domain")
PROTOCOL = option(
    "--protocol",
    type=Choice(["controlled", "paper"]),
    default="controlled",
    help="controlled runs the paper's protocol and the controls; paper skips the controls.",
)
PAIRS = repeatable(
    "--pair",
    "pairs",
    metavar="SOURCE-TARGET",
    help="Repeatable. The built-in forms are en, zh, fr, code, math and structured.  [default: "
    "en-math, en-zh, en-code and code-math; in other stimuli, the first form into four others]",
)
LAYERS = option(
    "--layers",
    help="The layers to patch and ablate: a comma list, or all. 0 is the first block's output.  "
    "[default: 8, evenly spaced]",
)
LLM = (STIMULI, *STIMULI_TABLE, OUT, PRESET, SEED, INSTANCES, *MODEL_OPTIONS)
PATCHING = (JOIN, PAIRS, LAYERS, PROTOCOL, *LLM)


def _fars(function: str, **arguments: Any) -> "Outcome":
    return _call(f"fars.{function}", "fars.options:Options", **arguments)


command(
    "llm-stimuli",
    partial(_fars, "stimuli_command:stimuli_command"),
    """Export a built-in set, or audit any stimuli.

    --stimuli without --out audits what it names. Otherwise the built-in set is exported.""",
    out("triform.csv", "The CSV file to write"),
    STIMULI,
    *STIMULI_TABLE,
    INSTANCES,
    SEED,
)
command(
    "llm-extract",
    partial(_fars, "commands:extract_command"),
    "Save each layer's last-token activations.",
    MODEL,
    *LLM,
)
command(
    "llm-analyze",
    partial(_fars, "commands:analyze_command"),
    "Measure the geometry and find the concept subspace.",
    MODEL,
    option(
        "--activations",
        type=PATH,
        help="In place of a model: [row, layer, width], or one array a layer, in npy, npz or "
        "safetensors.",
    ),
    option("--untrained", type=PATH, help="The same from an untrained model, as a control."),
    PROTOCOL,
    *LLM,
)
command(
    "llm-patch",
    partial(_fars, "commands:patch_command"),
    "Patch activations from one form into another, and ablate.",
    MODEL,
    *PATCHING,
)
command(
    "llm-study",
    partial(_fars, "commands:study_command"),
    """Run the whole FARS study, with a verdict on each claim.

    Several models each get a run folder (under --out, if given), and one report compares them.""",
    repeatable("--model", "models", help=f"Repeatable. {_MODEL_HELP}"),
    *PATCHING,
)
command(
    "llm-compare",
    partial(_fars, "commands:compare_command"),
    "Align the subspaces of two or more run folders.",
    RUNS,
    out("runs/<models>", "The comparison's folder"),
    option("--stimuli", type=PATH, help="Refuses a run that was not made from these stimuli."),
    *STIMULI_TABLE,
    PROTOCOL,
    PRESET,
    SEED,
)

# Tools


def _check_arguments(arguments: Sequence[str]) -> None:
    name, *rest = arguments
    try:
        subspan.commands[name].make_context(name, rest)
    except click.UsageError as error:
        raise click.ClickException(f"In the sweep's {name}: {error.format_message()}") from error


command(
    "report",
    partial(_call, "tools.redraw:redraw"),
    "Redraw a run folder's report from its tables, and write its figures as PDF too.",
    argument("path", type=PATH, metavar="RUN"),
)
command(
    "sweep",
    partial(_call, "tools.sweep.command:sweep_command", check=_check_arguments),
    """Run a TOML grid of tasks, seeds or models, here or on Slurm.

    Finished runs are skipped, and a failed one stops no other. Slurm needs the cluster extra.""",
    argument("file", type=PATH),
    out("runs/<file's name>", "The sweep's folder"),
)
command(
    "calibrate",
    partial(_call, "tools.calibrate.command:calibrate_command"),
    "Measure how often the verdicts err, on models whose truth is known.",
    repeatable(
        "--only",
        metavar="STUDY",
        help="Repeatable: rasp, ask, shapes, directions, program or fars.  [default: all]",
    ),
    SEED,
    option("--seeds", type=IntRange(1, 1000), default=20, help="From --seed upward."),
    out("runs/calibration"),
)
command(
    "bench",
    partial(_call, "tools.bench.command:bench_command"),
    """Time subspan beside other tools, and check that the answers agree.

    The peers come from the bench extra. One that is not installed is left out.""",
    repeatable(
        "--only",
        metavar="WORK",
        help="Repeatable: patching, extraction, single_edits, steering, swap_map, heads, "
        "joint_swap, interchange, rsa, ridge, probes, training or labels. By default only on a "
        "CPU: learned, analysis, llm_patch, llm_study, rasp_probe, rasp_interchange, ask_200, "
        "ask_2000 and ask_20000. By default only on a GPU: study, ask and paper_training.",
    ),
    option(
        "--repeats",
        type=IntRange(1, 100),
        help="[default: 3; 7 for the shortest work, and 1 for work of minutes]",
    ),
    out("runs/bench"),
    preset("quick", "smoke"),
    option(
        "--model",
        help="To patch and extract from.  [default: GPT-2; on a GPU, with random weights]",
    ),
    DEVICE,
    SEED,
)
command(
    "gpu-check",
    partial(_call, "tools.bench.gpu_check:gpu_check_command"),
    """Run the GPU tests, the benchmark and the paper presets, with no download.

    One call takes one turn, and ends with the status 3 if there is more to do. make gpu-check
    repeats it until the table is written.""",
    option(
        "--minutes",
        type=click.FloatRange(0, 1440, min_open=True),
        default=9,
        help="The length of one turn.",
    ),
    out("runs/gpu-check"),
    preset("paper", "smoke"),
    option("--device", default="cuda", help="cuda, one such as cuda:0, or cpu."),
)


def main() -> None:
    # The frameworks make millions of objects as they import, and each collection visits them all.
    gc.set_threshold(_OBJECTS_A_COLLECTION, 20, 50)
    atexit.register(gc.freeze)  # the collections at exit would take two seconds
    # The libraries' own bars and advice would bury a one-line error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # JAX would take three quarters of a GPU that PyTorch may need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Otherwise each batch's logits cost PyTorch thousands of page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN would keep a kernel of nearly a megabyte for each of a thousand shapes of product.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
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
