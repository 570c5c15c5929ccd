import gc
import os
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The models are tiny, so compiling takes far longer than running.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    older_emitters = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", older_emitters)

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # With cores of its own, a process starts no threads that spin while the other one works.
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)

# With both frameworks imported, collecting at the usual rate takes up to a tenth of the time.
gc.set_threshold(200_000, 20, 50)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Shared by the test processes and the commands that they start, so that each program is
    compiled once."""
    import jax

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in options.items():
            patch.setenv(f"JAX_{name.upper()}", str(value))
            jax.config.update(f"jax_{name}", value)
        yield


@pytest.fixture
def without_figures(monkeypatch):
    """For tests of other things: drawing takes longer than a tiny study does."""
    monkeypatch.setattr("experiments.report.page._save_figures", lambda *arguments: {})
    monkeypatch.setattr("experiments.fars.geometry.paper_subspaces._tsne", lambda x, seed: x[:, :2])


@pytest.fixture
def as_if_able():
    from tests.command_line import intervening_on_any_model

    with intervening_on_any_model():
        yield


@pytest.fixture(scope="session")
def reference():
    """Outside data with published values. It is not ours to ship."""
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the outside reference data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from tests.tiny_models import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folders(tmp_path_factory):
    from tests.tiny_models import save_tiny

    root = tmp_path_factory.mktemp("models")
    return [save_tiny(root / f"tiny-{family}", family) for family in ("gpt2", "llama")]


@pytest.fixture(scope="session")
def planted_gpt2():
    """It writes (a + b) mod 4, and also holds c. Noise in the weights lets the rest leak in."""
    import jax
    import numpy as np

    from tests.as_gpt2 import as_gpt2
    from tests.digits import digit_tokenizer
    from tests.planted import Planted

    wired, rng = Planted(values=4, width=48), np.random.default_rng([0, 0])
    noisy = jax.tree.map(
        lambda w: w + rng.normal(0, 0.004, w.shape).astype(w.dtype), wired.params()
    )
    return as_gpt2(wired.settings.decoder, noisy), digit_tokenizer()


@pytest.fixture(scope="session")
def planted_folder(planted_gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for part in planted_gpt2:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def study(model_folders, tmp_path_factory):
    """A finished two-model study: its folder, arguments and output. Copy it to change it."""
    from tests.command_line import figures_only_in, succeed

    folder = tmp_path_factory.mktemp("study")
    arguments = ["llm-study", "--preset", "smoke", "--pair", "en-math", "--pair", "en-code"]
    arguments += [part for model in model_folders for part in ("--model", model)]
    with figures_only_in("tiny-gpt2", folder.name):
        return folder, arguments, succeed(*arguments, "--out", folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one process, so that it is built once."""
    for item in items:
        group = "study" if "study" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest group goes first, so that both processes end on short ones.
    items.sort(key=lambda item: item.path.stem != "test_docs")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Releasing a model collects garbage, and need not look through what earlier modules left."""
    gc.collect()
    gc.freeze()
