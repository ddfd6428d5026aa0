"""Calls from several threads at once, and from a DataLoader's workers."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hwsim
from hwsim.errors import ModelError
from tests.support.networks import digest
from tests.support.tensor_calls import CHIP, A, model, plain, sim

# Large enough to be shared among the kernels' threads.
SQUARE = np.random.default_rng(0).integers(-128, 128, (520, 520))


class Work:
    """As a data set, so that it can go to a DataLoader's worker with its simulation."""

    def __init__(self):
        self.sim, self.model, self.chip = sim().on({"accumulator.bits": 12}), model().train(), CHIP

    def __getitem__(self, number):
        calls = [
            lambda: torch.from_numpy(self.chip.matmul(SQUARE, SQUARE).values),
            lambda: torch.from_numpy(hwsim.quantize(SQUARE, "mxfp4", rounding="stochastic", seed=1).codes),
            lambda: self.sim(A),
            lambda: hwsim.compile(self.model, self.chip, [A])(A),
        ]
        return digest(calls[number]())


@pytest.fixture(scope="module")
def expected():
    return [Work()[number] for number in range(4)]


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_threads_get_the_same_bits_and_lose_no_count(expected, use_threads, eager_switching):
    use_threads(2)
    work, once, numbers = Work(), Work(), [3, 3, 3, *[0, 1, 2, 2, 2] * 10]
    once.sim(A)
    filters, stderr = list(warnings.filters), sys.stderr
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work.__getitem__, numbers)) == [expected[number] for number in numbers]
    report = work.sim.report()
    assert (report.samples, report.overflows) == (30 * len(A), 30 * once.sim.report().overflows) > (0, 0)
    assert all(module.training for module in work.model.modules())
    assert (warnings.filters, sys.stderr) == (filters, stderr)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("start", "calls"), [("fork", 4), ("spawn", 3)])  # A new process compiles as any does.
def test_so_does_a_data_loaders_worker_after_the_parent_has_used_threads(start, calls, expected, use_threads):
    use_threads(2)
    work = Work()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work.__getitem__, range(2))) == expected[:2]
    loader = DataLoader(work, None, sampler=range(calls), num_workers=1, multiprocessing_context=start, timeout=240)
    assert list(loader) == expected[:calls]


class Paused(nn.Linear):
    """Stops in the middle of its first export."""

    has_stopped, may_go_on = threading.Event(), threading.Event()

    def forward(self, x):
        print("from the export", file=sys.stderr)
        logging.getLogger("user").error("from the export")
        self.has_stopped.set()
        assert self.may_go_on.wait(240)
        return super().forward(x)


def test_other_threads_go_on_and_are_heard_while_one_exports(capsys, caplog):
    expected = plain(sim()(A))
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(hwsim.compile, Paused(8, 2), CHIP, [A])
        try:
            assert Paused.has_stopped.wait(240)
            assert plain(sim()(A)) == expected
            print("from beside it", file=sys.stderr)
            logging.getLogger("user").error("from beside it")
            assert (capsys.readouterr().err, caplog.messages) == ("from beside it\n", ["from beside it"])
        finally:
            Paused.may_go_on.set()
    assert len(compiling.result().program.layers) == 1


def test_a_failed_export_prints_nothing(capfd):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(ModelError, match="depends on a tensor's values"):
        hwsim.compile(Branching(), CHIP, [A])
    assert capfd.readouterr() == ("", "")
