"""A batch that runs in pieces, on several threads, gives what it gives whole."""

import numpy as np
import pytest
import torch

import hwsim
from hwsim.graph import batches, executor


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(0)
    layers = (
        torch.nn.Conv2d(3, 8, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.Conv2d(8, 8, 3, groups=8),
    )
    x = torch.randn(11, 3, 8, 8)
    return hwsim.compile(torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32, 5)), "int8", [x]), 2 * x


@pytest.fixture
def batch_sizes(monkeypatch):
    """Makes pieces hold up to 4 samples, and lists the size of each that runs."""
    sizes, run_batch = [], executor.Executor.run_batch
    monkeypatch.setattr(batches, "_LEAST_OUTPUTS", 1)
    monkeypatch.setattr(batches, "_MOST_OUTPUTS", 4 * 512)
    monkeypatch.setattr(executor.Executor, "run_batch", lambda *given: sizes.append(given[3]) or run_batch(*given))
    return sizes


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("changes", [{}, {"accumulator.bits": 15}, {"requantize.rounding": "stochastic"}])
def test_outputs_and_reports_equal_the_references_on_the_whole_batch(compiled, changes, threads, use_threads, request):
    sim, x = compiled
    whole = sim.on(changes).using("reference")
    expected = whole(x)
    sizes = request.getfixturevalue("batch_sizes")
    use_threads(threads)
    in_pieces = sim.on(changes)
    np.testing.assert_array_equal(in_pieces(x), expected)
    assert in_pieces.report() == whole.report()
    assert sum(layer.clipped + layer.overflows for layer in whole.report().layers) > 0
    assert sizes[:2] == [1, 2]  # The trial of whether samples stay apart.
    assert sorted(sizes[2:]) == ([1] * 11 if in_pieces.uses_sample_numbers else [3, 4, 4])


def test_an_error_counts_and_points_into_the_whole_batch(compiled, use_threads, request):
    sim, x = compiled
    changes, messages = {"accumulator.bits": 15, "accumulator.overflow": "error"}, set()
    for threads, has_passed_the_trial in (1, None), (3, None), (3, True):
        use_threads(threads)
        narrow = sim.on(changes)
        narrow.executor._samples_stay_apart = has_passed_the_trial
        with pytest.raises(hwsim.HwsimError, match="overflowed") as caught:
            narrow(x)
        messages.add(str(caught.value))
        sizes = request.getfixturevalue("batch_sizes")
    assert len(messages) == 1
    assert 4 in sizes


class Preprocessed(torch.nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.head = first, torch.nn.Linear(4, 512)

    def forward(self, x):
        return self.head(self.first(x))


@pytest.mark.parametrize("first", [lambda x: torch.where(x.max() > 50, x / 255, x), lambda x: x / (1 + x.size(0) // 8)])
def test_a_batch_stays_whole_if_its_samples_meet_only_on_other_inputs(first, batch_sizes):
    x = torch.rand(9, 4)
    sim = hwsim.compile(Preprocessed(first), "int8", [x])
    x[0] = 200
    np.testing.assert_array_equal(sim(x), sim.trace(x)["head"].outputs.dequantize().astype(np.float32))
