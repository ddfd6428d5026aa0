"""Zeros have no range of their own. The scale that they get must not magnify an analog array's noise."""

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.frontend.weights import with_quiet_zero_channels

NOISY = {"reads.adc_noise": 1}


def errors(layer, x, settings, calibration=None):
    sim = hwsim.compile(layer, hwsim.accelerator("pcm", settings), [x if calibration is None else calibration])
    return (sim(x) - layer(x).detach()).square()


@pytest.mark.parametrize("settings", [{}, {"weights.symmetric": False}, {"inputs.dynamic": True}], ids=str)
@pytest.mark.parametrize(("size", "bias"), [(0, 0), (0, 0.5), (1e-9, 0.5)])
def test_a_dead_channel_is_no_noisier_than_a_live_one(size, bias, settings):
    layer = nn.Linear(64, 8)
    layer.weight.data[0] *= size
    layer.bias.data[0] = bias
    by_channel = errors(layer, torch.randn(32, 64), NOISY | settings).mean(0).sqrt()
    assert by_channel[0] <= 1.5 * by_channel[1:].max() < 0.5


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer_of_zeros_gives_its_bias(has_bias, granularity):
    layer = nn.Linear(64, 8, has_bias)
    layer.weight.data.zero_()
    assert errors(layer, torch.randn(32, 64), NOISY | {"weights.granularity": granularity}).max().sqrt() < 2e-3


@pytest.mark.parametrize("granularity", ["token", "tensor"])
def test_a_row_of_zeros_under_dynamic_scales(granularity):
    x = torch.randn(32, 64)
    x[0] = 0
    settings = NOISY | {"inputs.dynamic": True, "inputs.granularity": granularity}
    by_row = errors(nn.Linear(64, 8), x, settings).mean(1)
    assert by_row[0] < by_row[1:].min()


def test_an_input_that_calibration_saw_only_as_zeros():
    layer, x, settings = nn.Linear(64, 8), torch.zeros(32, 64), {"reads.noise": 200, "adc.bits": "ideal"}
    assert errors(layer, x, settings).mean() <= errors(layer, x, settings, torch.randn(32, 64)).mean()


def test_quantize_and_imported_codes_give_a_zero_channel_the_least_scale():
    weights = np.array([[0, 0.127, 1.27]] * 2)
    assert np.allclose(hwsim.quantize(weights, "int8", 0, granularity="channel").scale, [0.001, 0.001, 0.01])
    imported = hwsim.QTensor([[0, 127, 127]] * 2, "int8", [[1, 0.001, 0.01]])
    assert with_quiet_zero_channels(imported, (-2,)).scale.tolist() == [[0.001, 0.001, 0.01]]
