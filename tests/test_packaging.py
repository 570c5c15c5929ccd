import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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


def test_importing_subspan_loads_no_framework():
    program = "import sys, subspan; subspan.rsa, subspan.load; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert {"stats", "torch", "jax", "transformers"} & set(printed.split()) == {"stats"}
