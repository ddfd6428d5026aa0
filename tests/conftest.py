import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import hwsim
from hwsim.cli import main
from hwsim.formats import multipliers, registry
from hwsim.models.zoo import load_digits

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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
