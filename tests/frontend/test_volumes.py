"""Convolutions and pools in three dimensions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hwsim
from tests.support.networks import Function, compiled, relative_error, with_statistics

WIDE = {"inputs.format": "int16", "weights.format": "int16", "outputs.format": "int16", "accumulator.bits": 48}
CLIPS = torch.randn(3, 4, 7, 6, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_follow_float():
    layers = {
        "strided": nn.Conv3d(4, 6, (3, 2, 1), (2, 1, 2), (2, 1, 0), groups=2),
        "dilated": nn.Conv3d(4, 2, 2, padding="same", dilation=(3, 1, 2)),
        "reflected": nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect", groups=4),
        "turned": nn.ConvTranspose3d(4, 2, (2, 3, 2), (2, 1, 3), (1, 1, 0), (1, 0, 1), groups=2),
    }
    model = Function(lambda m, x: {name: getattr(m, name)(x) for name in layers}, **layers)
    sim = compiled(model, CLIPS, WIDE)
    assert [layer.name for layer in sim.program.layers] == [*layers]
    for name, expected in model(CLIPS[:1]).items():
        assert relative_error(sim(CLIPS[:1])[name], expected) < 1e-3, name


def test_a_convolution_is_one_exact_sum_with_its_batch_norm_folded_in(tmp_path):
    model = with_statistics(nn.Sequential(nn.Conv3d(4, 5, 3, padding=1), nn.BatchNorm3d(5), nn.ReLU()))
    sim = compiled(model, CLIPS)
    sim.save(tmp_path / "saved.hwsim")
    assert torch.equal(hwsim.load(tmp_path / "saved.hwsim")(CLIPS), sim(CLIPS))
    assert relative_error(sim(CLIPS), model(CLIPS)) < 0.03
    (layer,) = sim.report().layers
    assert (layer.shape["m"], layer.shape["k"], layer.shape["n"]) == (7 * 6 * 5, 4 * 27, 5)
    assert {op.op for op in sim.report().off_array} == {"quantize", "dequantize"}


def pools(m, x):
    pooled = F.max_pool3d(x, 2, return_indices=True)
    return {
        "max": F.max_pool3d(x, (3, 2, 3), 2, 1, (2, 1, 1), ceil_mode=True, return_indices=True),
        "unpool": F.max_unpool3d(*pooled, 2, output_size=x.shape[-3:]),
        "adaptive max": F.adaptive_max_pool3d(x, (3, 2, 4), return_indices=True),
        "average": F.avg_pool3d(x, (2, 3, 2), (1, 2, 2), 1),
        "partial windows": [F.avg_pool3d(x, 3, 2, 1, True, counts_padding) for counts_padding in (True, False)],
        "last window in the padding": F.avg_pool3d(x, 2, 2, 1, True, False),
        "divisor": F.avg_pool3d(x, 2, divisor_override=3),
        "adaptive average": [F.adaptive_avg_pool3d(x, size) for size in (1, (7, 2, 1), (4, 4, 3))],
        "local response": F.local_response_norm(x[:, :, 0], 3),
    }


@pytest.mark.filterwarnings("ignore:no operation of this model")
def test_pools_give_torchs_values():
    torch.testing.assert_close(compiled(Function(pools), CLIPS[:2])(CLIPS), pools(None, CLIPS))


def test_pools_of_codes_stay_in_integers():
    model = nn.Sequential(nn.Conv3d(4, 4, 1), nn.MaxPool3d(2, 1), nn.AvgPool3d(3, 2, 1, count_include_pad=False))
    sim = compiled(model, CLIPS, WIDE)
    assert relative_error(sim(CLIPS), model(CLIPS)) < 1e-3
    assert not sim.report().float_ops
