import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("experiments", "jax_rasp", "llm_bridge", "stats")


def test_the_wheel_is_whole_and_hides_no_users_experiments_folder(tmp_path):
    source = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("cli.py", "subspan.py"):
        shutil.copy(ROOT / name, source)
    expected = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        about = {
            Path(name).name: wheel.read(name) for name in wheel.namelist() if ".dist-info" in name
        }
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
    assert "experiments/__init__.py" not in expected
    assert b"subspan = cli:main" in about["entry_points.txt"]
    assert b"Requires-Dist: torch" in about["METADATA"]


def import_beside(file, folder):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("raise SystemExit('the file was run')")
    command = [sys.executable, "-c", "import subspan"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "file",
    ["stats.py", "stats/__init__.py", "experiments/__init__.py", "experiments/console.py"],
)
def test_importing_subspan_names_the_file_that_is_in_the_way(file, tmp_path):
    assert f"ImportError: {tmp_path / file} hides" in import_beside(file, tmp_path).stderr


@pytest.mark.parametrize("file", ["experiments/mine.py", "experiments/sweep.py", "cli.py"])
def test_a_file_that_hides_nothing_from_python_is_no_obstacle(file, tmp_path):
    assert import_beside(file, tmp_path).returncode == 0


def test_importing_subspan_loads_no_framework():
    program = "import sys, subspan; subspan.rsa, subspan.load; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert {"stats", "torch", "jax", "transformers"} & set(printed.split()) == {"stats"}
