"""AdaRound and QDrop."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim import compress
from hwsim.compiler import compressed
from hwsim.compress.quantizer import LearnedStep
from hwsim.compress.reconstruction import ActivationStep, AdaRound
from hwsim.compress.reconstruction.blocks import residual_blocks, single_layers
from hwsim.compress.reconstruction.samples import ActivationCache, drawer
from hwsim.frontend.capture import Capture
from hwsim.models.vit import EncoderBlock
from tests.support.networks import Function, relative_error

LOW = {"weights.format": "int3", "inputs.format": "int4"}


def cnn():
    """Half of one layer is pruned."""

    def forward(m, x):
        x = m.stem(x).relu()
        return m.head((m.second(m.first(x).relu()) + m.skip(x)).relu().mean((2, 3)))

    block = {"first": nn.Conv2d(16, 32, 3, 2, 1), "second": nn.Conv2d(32, 32, 3, 1, 1, groups=2)}
    model = Function(forward, stem=nn.Conv2d(2, 16, 3), skip=nn.Conv2d(16, 32, 1, 2), head=nn.Linear(32, 6), **block)
    model.first.weight.data[:, ::2] = 0
    return model, [torch.randn(8, 2, 1, 1) + torch.randn(8, 2, 27, 27) / 4 for _ in range(5)]


def attention():
    """Its batches differ in length."""
    model, mixing = nn.Sequential(EncoderBlock(16, 2, 32), nn.Linear(16, 8)), torch.randn(3, 16)
    return model, [torch.randn(8, length, 3) @ mixing for length in (6, 9, 4, 9, 7)]


@cache
def captured(build):
    """The last batch is held out."""
    torch.manual_seed(0)
    model, (*batches, held_out) = build()
    return Capture(model, batches), held_out, model(held_out)


def job_for(build, overrides):
    return compress.Job(captured(build)[0].copy(), hwsim.accelerator("int8", overrides).spec)


def simulated(build, methods, overrides, preset="int8", **options):
    return compressed(captured(build)[0].copy(), hwsim.accelerator(preset, overrides), methods, **options)


@pytest.mark.parametrize(
    ("build", "method", "preset", "overrides"),
    [
        (cnn, "adaround", "int8", {"weights.format": "int3"}),
        (cnn, "adaround", "int8", {"weights.format": "uint3", "weights.symmetric": False, "inputs.dynamic": True}),
        (cnn, "qdrop", "int8", LOW | {"weights.granularity": "tensor"}),
        (attention, "adaround", "mxfp8", {"weights.format": "mxfp4"}),
        (attention, "qdrop", "int8", {"weights.format": "nf4", "inputs.format": "fp8_e4m3"}),
    ],
)
def test_learning_beats_the_nearest_codes_on_held_out_data(build, method, preset, overrides):
    _, x, expected = captured(build)
    plain, learned = (
        relative_error(simulated(build, methods, overrides, preset)(x), expected)
        for methods in ([], f"{method}:steps=30,positions=100,fit_scales=false")
    )
    assert learned < 0.8 * plain


def test_each_weight_takes_a_neighbour_and_pruned_ones_stay_zero():
    job = job_for(cnn, LOW | {"weights.power_of_two": True})
    compress.registry.method_of("qdrop:steps=10,positions=100")(job)
    trace, moved = compressed(job.capture, hwsim.accelerator(job.spec), []).trace(captured(cnn)[1][:1]), 0
    for slot in job.slots().weights.values():
        codes = trace[slot.name].weights
        codes = codes.transposed((1, 0)) if codes.ndim == 2 else codes
        quotients = slot.weights / codes.scale
        assert (np.abs(codes.values - quotients.clip(-4, 3)) < 1).all()
        assert (np.log2(codes.scale) % 1 == 0).all()
        moved += np.count_nonzero(codes.values != np.rint(quotients).clip(-4, 3))
    assert moved
    assert not trace["first"].weights.values[:, ::2].any()


def test_fitted_scales_lower_the_weights_error():
    def error(fit_scales):
        AdaRound(steps=1, rate=1e-9, fit_scales=fit_scales)(job := job_for(cnn, {"weights.format": "int2"}))
        return sum(np.square(x.start.dequantize() - x.weights).sum() for x in job.slots().weights.values())

    assert error(True) < 0.7 * error(False)


def test_fitted_biases_cancel_the_mean_error():
    model, x = nn.Sequential(nn.Conv1d(6, 6, 3, groups=6), nn.Flatten(), nn.Linear(30, 4)), torch.randn(16, 6, 7) + 3
    capture, chip = Capture(model, [x]), hwsim.accelerator("int8", {"weights.format": "int3"})
    plain, fitted = (
        (compressed(capture.copy(), chip, AdaRound(steps=2, fit_biases=fit))(x) - model(x)).mean(0).norm()
        for fit in (False, True)
    )
    assert fitted < plain / 10


def test_only_qdrop_moves_activation_scales():
    def scales(methods):
        trace = simulated(cnn, methods, LOW).trace(captured(cnn)[1][:1])
        return np.array([layer.inputs.scale.item() for layer in trace.layers])

    plain = scales([])
    assert (scales("qdrop:steps=4") != plain).all()
    assert (scales("adaround:steps=4") == plain).all()


def test_the_fast_activation_quantizer_equals_lsq():
    slot = next(iter(job_for(cnn, LOW).slots().read.values()))
    x = (torch.randn(500) * 6 * slot.start.scale.item()).requires_grad_()
    with torch.no_grad():  # They differ on whether the half step past each end counts as clipped.
        steps = x / slot.start.scale.item() + slot.start.zero_point.item()
        x[((steps + 0.5).abs() - 7.75).abs() <= 0.26] = 0.01
    fast, slow = (
        (y := one(x), *torch.autograd.grad((y * torch.arange(500)).sum(), [x, one.growth]))
        for one in (ActivationStep(slot), LearnedStep(slot))
    )
    torch.testing.assert_close(fast, slow, rtol=1e-4, atol=1e-5)


def test_the_seed_alone_decides_the_draws():
    x, state = captured(cnn)[1], torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (simulated(cnn, f"qdrop:steps=4,seed={seed}", LOW)(x) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (cnn, [["stem"], ["first", "second", "skip"], ["head"]]),
        (attention, [["0.attn.query", "0.attn.key", "0.attn.value", "0.attn.proj"], ["0.fc1", "0.fc2"], ["1"]]),
    ],
)
def test_blocks_are_found_from_the_graph(build, expected):
    job = job_for(build, {})
    slots = job.slots().weights
    assert [[slots[x].name for x in block.layers] for block in residual_blocks(job.network, slots)] == expected


def test_a_step_sees_windows_of_a_residual_block():
    job = job_for(cnn, {})
    block = residual_blocks(job.network, job.slots().weights)[1]
    pairs = ActivationCache(job.network, job.batches(""), np.inf).before(block.nodes[0], {})
    pair = drawer(job.network, block, pairs, 300, np.random.default_rng(0))()
    [source] = block.inputs
    assert pair.exact[source].shape == (3, 16, 19, 19)
    assert torch.equal(pair.exact[source], pair.rounded[source])


def test_the_cache_keeps_to_its_limit_and_takes_batches_back():
    job = job_for(cnn, {})
    blocks, batches = single_layers(job.network, job.slots().weights), job.batches("")
    small, whole = (ActivationCache(job.network, batches, most) for most in (1_400_000, np.inf))
    counts = []
    for block in blocks:
        pairs, expected = (one.before(block.nodes[0], {}) for one in (small, whole))
        counts.append(len(pairs))
        assert sum(pair.bytes for pair in pairs) <= 1_400_000
        for pair, other in zip(pairs, expected, strict=False):
            assert torch.equal(pair.rounded[block.inputs[0]], other.exact[block.inputs[0]])
    assert counts == [4, 2, 1, 1, 4]
    with pytest.warns(hwsim.HwsimWarning, match="only 1 of 4 calibration batches fit"):
        simulated(cnn, "adaround:steps=1,cache_mb=1.2", {})
    with pytest.raises(hwsim.HwsimError, match="one batch at layer first needs more than cache_mb"):
        simulated(cnn, "adaround:steps=1,cache_mb=0.1", {})


def test_progress_counts_every_step():
    totals, counts = [], []

    @contextmanager
    def progress(activity, total):
        totals.append((activity, total))
        yield counts.append

    simulated(cnn, "qdrop:steps=2", {}, progress=progress)
    assert (totals, sum(counts)) == ([("QDrop", 6)], 6)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("adaround:steps=0", "steps must be a whole number from 1 up"),
        ("adaround:rate=nan", "rate must be above 0"),
        ("adaround:drop=0.5", "no option 'drop'"),
        ("qdrop:drop=1", "drop must be at least 0 and below 1"),
        ("qdrop:scale_rate=-1", "scale_rate must be from 0"),
        ("qdrop:cache_mb=0", "cache_mb must be above 0"),
        ("qdrop:seed=-1", "seed must be a whole number"),
    ],
)
def test_bad_options_are_refused(method, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.compile(None, "int8", methods=method)


def test_an_error_that_is_not_finite_is_refused():
    with pytest.raises(hwsim.HwsimError, match="adaround: the error at layer 0 is NaN or infinite"):
        hwsim.compile(nn.Sequential(nn.Linear(4, 4)), "int8", [torch.randn(8, 4) * 1e30], methods="adaround")
