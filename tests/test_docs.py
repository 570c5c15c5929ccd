"""Every command and Python example in the manual is run, at a small size.

Tiny models stand in a hub cache of our own under the names that the manual uses. The tutorial runs
in test_rasp_study.py, `sweep` in test_sweep.py, `srun` in test_layouts.py, and `calibrate` in
test_ground_truth.py.
"""

import json
import re
import runpy
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants

import cli
from experiments.rasp.plans.presets import FIELDS
from tests.command_line import run_python_here, succeed
from tests.manual import DOCS, PAGES, ROOT, SCALE, TUTORIAL, blocks, commands
from tests.tiny_models import save_adapter, save_tiny, tiny_encoder, tiny_tokenizer

_COMMIT = "0" * 40
PROGRAMS = DOCS / "programs.md"
OWN_MODEL, OWN_SCRIPT = DOCS / "own-model.md", ("python", "docs/examples/own_model.py")
_DEMO = re.findall(r"^\t\$\(BIN\)/(subspan .*)$", (ROOT / "Makefile").read_text(), re.M)
# These lead up to this very test.
_SETUP = (
    "make install",
    "make test",
    "pip install .",
    "pip install --editable .[cuda,dev,bench]",
    "source .venv/bin/activate",
)


def lines_of(page):
    found = []
    for words in commands(page):
        if words == ["make", "demo"]:
            found += [tuple(line.split()) for line in _DEMO]
        elif words == ["make", "gpu-check"]:
            found.append(("subspan", "gpu-check"))
        elif " ".join(words) not in _SETUP:
            found.append(tuple(words))
    return found


# A dictionary keeps the order, and a later line may need the run folder of an earlier one.
SHOWN = list({line: 0 for page in PAGES if page != TUTORIAL for line in lines_of(page)})
LINES = [line for line in SHOWN if line[0] == "subspan" and line[1] not in ("sweep", "calibrate")]


def smaller(name, *arguments):
    """The same command on less work. Of two values for one option, the later holds."""
    takes = {flag for option in cli.subspan.commands[name].params for flag in option.opts}
    small = ["--preset=smoke", "--layers=1", "--repeats=1"]
    if name.startswith("llm"):
        is_table = "--stimuli" in arguments and "matched" not in arguments
        small += ["--protocol=paper"] + ([] if is_table else ["--pair=en-math"])
    elif name == "gpu-check":
        small += ["--device=cpu"]
    elif name == "bench":  # gpu-check runs all the other rows
        small += ["--only=learned"]
    elif "runs/count" in arguments:  # it has one layer
        small = ["--preset=smoke", "--at=last"]
    elif name == "steer":
        small = ["--max-new-tokens=2"]
    elif name == "rasp-compile":
        small = ["--set=vocab_size=8", "--set=train_length=10", "--set=test_length=10"]
    elif name == "rasp-compare":  # shorter sequences of its task are too few
        small = ["--preset=smoke", "--set=depth=1", "--set=train_length=18", "--set=test_length=18"]
    elif name.startswith("rasp"):
        if "--model" in arguments:
            small += ["--shots=2"]
        else:
            small = ["--preset=smoke", "--set=depth=1"]
        # Equal shapes let the tasks share compiled programs.
        small += ["--set=vocab_size=24", "--set=train_length=12", "--set=test_length=16"]
    added = [option for option in small if option.partition("=")[0] in takes]
    return [name, *arguments, *added]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    tuned = save_tiny(folder / "checkpoints" / "tuned", num_hidden_layers=2)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} Answer:"
    tokenizer.save_pretrained(tuned)
    names = {line[at + 1] for line in LINES for at, word in enumerate(line) if word == "--model"}
    save_adapter(tuned.with_name("lora"), save_tiny(tuned.with_name("base"), "llama"))
    encoder, with_mask = tiny_encoder("distilbert")
    with_mask.add_tokens([" are"])  # a mask stands for one token
    for part in (encoder, with_mask):
        part.save_pretrained(tuned.with_name("encoder"))
    for name in {"openai-community/gpt2", *(name for name in names if name[0] != ".")}:
        cached = folder / "hub" / f"models--{name.replace('/', '--')}"
        stand_in = tuned.with_name("encoder") if "bert" in name else tuned
        shutil.copytree(stand_in, cached / "snapshots" / _COMMIT)
        (cached / "refs").mkdir()
        for revision in ("main", "step1000"):
            (cached / "refs" / revision).write_text(_COMMIT)
    shutil.copytree(DOCS / "examples", folder / "docs" / "examples")
    shutil.copy(DOCS / "examples" / "arithmetic.csv", folder / "stimuli.csv")
    for seed, name in enumerate(("tuned.npy", "random.npy")):
        np.save(folder / name, np.random.default_rng(seed).normal(size=(120, 2, 16)))
    return folder


@pytest.fixture
def in_workspace(workspace, monkeypatch, without_figures):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("experiments.tools.bench.gpu_check.run_python", run_python_here)
    with chdir(workspace):
        yield


@pytest.mark.parametrize("line", LINES, ids=" ".join)
def test_every_command_runs(line, in_workspace):
    if line[1] == "ask" and "runs/count" in line and not Path("runs/count").exists():
        succeed(*smaller("rasp-train", "count"))
    printed = succeed(*smaller(*line[1:])).out
    assert printed
    assert all(Path(path).is_file() for path in re.findall(r"^Report: (.*)$", printed, re.M))
    if line[1] in ("bench", "gpu-check"):
        table = pd.read_csv(f"runs/{line[1]}/tables/bench.csv")
        rows, checked = (19, 9) if line[1] == "gpu-check" else (1, 1)
        assert table["work"].nunique() == rows
        assert not table["result"].str.startswith("failed").any()
        compared = table.dropna(subset="difference")
        assert compared["work"].nunique() >= checked  # and more with the peers of the bench extra
        assert (compared["difference"] <= compared["tolerance"]).all()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_every_python_example_prints_what_it_says(page, in_workspace, capsys):
    program = "\n".join(blocks(page, "python")).replace("layer = 6", "layer = 1")
    if "runs/gpt2" in program:
        succeed("llm-extract")
    if "runs/count" in program:
        succeed(*smaller("rasp-probe", "count"))
    small = 'preset="smoke", protocol="paper"' if "study_model" in program else 'preset="smoke"'
    exec(program.replace('preset="quick"', small), {})
    expected = re.findall(r"^print\(.*\)  # (.*)$", program, re.M)
    assert capsys.readouterr().out.splitlines() == expected != []


def test_the_script_trains_a_model_that_uses_its_variable(tmp_path, without_figures):
    script = ROOT / OWN_SCRIPT[1]
    assert blocks(OWN_MODEL, "py")[0] in script.read_text("utf-8")
    with chdir(tmp_path):
        result = runpy.run_path(str(script))["result"]
    assert "decodable and used" in set(result.verdicts["verdict"])
    assert result.answer[0] in OWN_MODEL.read_text("utf-8")


def test_the_program_that_is_shown_is_the_examples():
    assert blocks(PROGRAMS, "py")[0] in (DOCS / "examples" / "hop.py").read_text("utf-8")


def test_the_notebook_runs(in_workspace):
    cells = json.loads((DOCS / "examples" / "ask.ipynb").read_text(encoding="utf-8"))["cells"]
    program = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    with chdir("docs/examples"):
        exec(program.replace('preset="quick"', 'preset="smoke"'), names)
    assert set(names["number"].means) == {"singular", "plural"}
    assert "of 192 texts" in names["result"]._repr_html_()


def test_no_command_or_example_escapes_these_tests():
    assert {line[1] for line in SHOWN if line[0] == "subspan"} == set(cli.subspan.commands)
    elsewhere = {*map(tuple, commands(SCALE)[:2]), ("subspan", "calibrate"), OWN_SCRIPT}
    assert set(SHOWN) - set(LINES) == elsewhere
    fences = {
        (page, kind)
        for page in PAGES
        for kind in re.findall(r"^```(\w+)", page.read_text("utf-8"), re.M)
    }
    others = {fence for fence in fences if fence[1] not in ("sh", "python", "text")}
    assert others == {(TUTORIAL, "py"), (OWN_MODEL, "py"), (PROGRAMS, "py"), (SCALE, "toml")}


def test_every_link_to_a_file_leads_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_link_to_a_section_finds_its_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_the_reference_has_every_command_option_and_setting():
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    options = [option for command in cli.subspan.commands.values() for option in command.params]
    flags = {flag for option in options for flag in option.opts if flag.startswith("--")}
    names = [*cli.subspan.commands, *sorted(flags), *FIELDS]
    assert [name for name in names if not re.search(rf"`{name}[` ]", page)] == []
