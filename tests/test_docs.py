"""The commands and programs in the manual are real."""

import re
import shlex
from pathlib import Path

import pytest

import cli
from jax_rasp.settings import Settings
from tests.manual import blocks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_documented_command_parses():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("subspan ")
    ]
    for name, *arguments in commands:
        cli.subspan.commands[name].make_context(name, arguments)
    assert {name for name, *_ in commands} == set(cli.subspan.commands)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_every_python_example_prints_what_it_says(page, study, model_folders, capsys):
    program = "\n".join(blocks(page, "python")).replace("layer = 6", "layer = 1")
    program = program.replace("runs/gpt2", str(study[0] / "tiny-gpt2"))
    program = program.replace("docs/examples", str(ROOT / "docs/examples"))
    exec(program.replace("openai-community/gpt2", str(model_folders[0])), {})
    expected = re.findall(r"^print\(.*\)  # (.*)$", program, re.M)
    assert capsys.readouterr().out.splitlines() == expected != []


def test_every_link_to_a_file_leads_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_training_setting_is_described():
    page = (ROOT / "docs/rasp.md").read_text(encoding="utf-8")
    assert [name for name in Settings.__dataclass_fields__ if f"`{name}`" not in page] == []
