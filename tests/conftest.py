import copy
import gc
import importlib
import os
import zlib
from pathlib import Path
from types import SimpleNamespace

import platformdirs
import pytest
import torch
from hypothesis import HealthCheck, settings

import hwsim
from hwsim.cli import main
from hwsim.formats import multipliers, registry
from hwsim.frontend import capture
from hwsim.models.resnet import ResNet
from hwsim.models.vit import VisionTransformer
from hwsim.models.zoo import load_digits
from hwsim.pe import python as python_pes

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
gc.set_threshold(100_000, 20, 20)  # torch.export and numba make millions of objects, which the collector keeps walking.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Its idle threads spin, on cores that the other workers need.
if os.environ.get("CI"):  # There, a missing package fails the tests that need it.
    pytest.importorskip = lambda name, **_: importlib.import_module(name)


def pytest_addoption(parser):
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.addoption("--real-data", type=Path, default=default, help="the folder that holds photos/ and tensor-cores/")


@pytest.fixture(scope="session")
def real_data(request):
    def find(name):
        folder = request.config.getoption("--real-data") / name
        if not folder.is_dir():
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"no real data at {folder}; name its parent with --real-data")
        return folder

    return find


@pytest.fixture(scope="session")
def photos(real_data):
    return real_data("photos")


@pytest.fixture
def use_threads():
    before = hwsim.get_threads()
    yield hwsim.set_threads
    hwsim.set_threads(before)


@pytest.fixture(scope="session", autouse=True)
def one_export_of_each_built_in_model():
    """Many tests compile these, and torch.export takes most of that time."""
    export, known = capture._network, {}

    def network_of(module, call, *options):
        if type(module) not in (ResNet, VisionTransformer) or len(call.args) != 1 or call.kwargs:
            return export(module, call, *options)
        weights = b"".join(name.encode() + x.numpy().tobytes() for name, x in module.state_dict().items())
        key = repr(module), zlib.crc32(weights), call.args[0].shape, options
        if key not in known:
            known[key] = export(copy.deepcopy(module), call, *options)
        return known[key].copy()[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "_network", network_of)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_netlist_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path_factory.getbasetemp() / "cache" / name)
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    images, labels = load_digits("test")
    return SimpleNamespace(
        images=torch.from_numpy(images),
        labels=torch.from_numpy(labels),
        calibration=torch.from_numpy(load_digits("calibration")[0]),
    )


@pytest.fixture
def hwsim_cli(capsys):
    def call(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return call


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(multipliers, "_registered", {})
    monkeypatch.setattr(python_pes, "_registered", {})
