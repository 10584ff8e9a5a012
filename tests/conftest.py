import os
import sys

os.environ.update(HF_HUB_OFFLINE="1", LIGHTLY_DID_VERSION_CHECK="True")
if "SSLTK_TEST_GPU" not in os.environ:  # Many tests fork, which CUDA forbids. See test_gpu.py.
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["SSLTK_HIDDEN_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # Test processes share the cores, and threads that must share one crawl.

import pytest
import torch
from collection import TINY, write_collection
from hypothesis import HealthCheck, settings

import ssltk

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# If an export came first, autograd would start threads for made-up GPUs, and no forked test could train.
torch.ones(1, requires_grad=True).backward()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_shared_fixtures(tmp_path_factory):
    os.environ["SSLTK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SSLTK_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """train/ and val/ as domain/class/image: 96 and 36 images, of two domains and three classes."""
    root = tmp_path_factory.mktemp("images")
    write_collection(root / "train", 16, seed=0)
    write_collection(root / "val", 6, seed=1)
    return root


@pytest.fixture(scope="session")
def tiny(images):
    """A recipe that trains in a fraction of a second."""
    file = images / "tiny.toml"
    file.write_text(TINY)
    return file


@pytest.fixture
def train(tiny):
    """Train the tiny recipe into ./run."""
    return lambda *overrides: ssltk.train(tiny, ["output=run", *overrides])


@pytest.fixture
def card():
    """The stand-in GPU, on which everything in the test then runs."""
    from ssltk.testing import stand_in_gpu

    with stand_in_gpu() as card:
        yield card


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    ssltk.train(tiny, {"output": folder})
    return folder


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution with an entry point, as pip would."""
    monkeypatch.syspath_prepend(tmp_path / "site")

    def lay_out(package, text):
        info = tmp_path / "site" / f"{package}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[ssltk]\n{package} = {package}\n")
        (info.parent / f"{package}.py").write_text(text)
        sys.path_importer_cache.pop(str(info.parent), None)
        sys.modules.pop(package, None)

    return lay_out


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """These tests run only when they are asked for, so a missing library is a failure."""
    report = yield
    if report.skipped and item.get_closest_marker("libraries"):
        report.outcome = "failed"
    return report
