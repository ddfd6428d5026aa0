"""Images and sequences of another size than the one compiled for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hwsim
from hwsim.errors import OperandError
from hwsim.frontend import capture
from hwsim.frontend.export import ImageSizes
from tests.support.networks import Function, compiled, relative_error

WIDE = {"weights.format": "int16", "accumulator.bits": 48} | {
    f"{part}.{key}": x for part in ("inputs", "outputs") for key, x in {"format": "int16", "headroom": 2}.items()
}


def images(height, width):
    return torch.randn(3, 3, height, width)


def segmenter():
    def forward(m, x):
        skip = m.first(x).relu()
        low = m.norm(m.down(F.max_pool2d(skip, 2)))
        low = low * F.adaptive_avg_pool2d(low, 1).sigmoid()
        both = torch.cat([skip, F.interpolate(low, scale_factor=2.0)], 1)
        return F.interpolate(m.last(both), x.shape[-2:], mode="bilinear")

    parts = {"first": nn.Conv2d(3, 4, 3, padding=1), "down": nn.Conv2d(4, 4, 1), "last": nn.Conv2d(8, 2, 3, 2)}
    return Function(forward, norm=nn.GroupNorm(2, 4), **parts)


@pytest.mark.parametrize("preset", ["int8", "int8-only"])
def test_a_segmenter_takes_any_size_that_it_can_and_computes_as_a_fixed_one(preset, tmp_path, monkeypatch):
    model, x, other = segmenter(), images(12, 12), images(8, 22)
    compiled(model, x, WIDE, preset).save(tmp_path / "saved.hwsim")
    sim = hwsim.load(tmp_path / "saved.hwsim")
    assert relative_error(sim(other), model(other)) < 2e-3
    assert sim.report().layers[0].shape["m"] == 8 * 22
    with pytest.raises(OperandError, match=r"\(3, 3, 9, 12\), but the model takes \(N, 3, 12, 12\)"):
        sim(images(9, 12))
    monkeypatch.setattr(capture, "_image_sizes", lambda calls: ImageSizes.FIXED)
    assert torch.equal(sim(x), compiled(model, x, WIDE, preset)(x))


@pytest.mark.parametrize(
    ("is_other_branch", "taken", "refused"),
    [
        (lambda h, w: h * w > 5000, (70, 70), (71, 71)),
        (lambda h, w: h != w, (9, 9), (9, 8)),
        (lambda h, w: h != 8, (8, 30), (9, 8)),
        (lambda h, w: w // 16 == 1, (8, 32), (8, 16)),
    ],
)
def test_a_size_for_which_the_model_takes_another_branch_is_refused(is_other_branch, taken, refused):
    model = Function(lambda m, x: m.conv(-x if is_other_branch(*x.shape[2:]) else x), conv=nn.Conv2d(3, 2, 1))
    sim, x = compiled(model, images(8, 8), WIDE), images(*taken)
    assert relative_error(sim(x), model(x)) < 2e-3
    with pytest.raises(OperandError, match="but the model takes"):
        sim(images(*refused))


def test_a_model_that_cuts_images_into_tokens_needs_two_sizes_to_calibrate_on():
    def forward(m, x):
        tokens = m.patches(x).flatten(2).mT
        return (tokens @ tokens.mT).softmax(-1) @ tokens

    model, x = Function(forward, patches=nn.Conv2d(3, 4, 2, 2)), images(6, 10)
    with pytest.raises(OperandError, match="calibration batches of both sizes"):
        compiled(model, images(8, 8))(x)
    sim = hwsim.compile(model, hwsim.accelerator("int8", WIDE), [images(8, 8), images(12, 8)])
    assert relative_error(sim(x), model(x)) < 2e-3


def test_a_sequence_is_free_below_the_length_at_which_the_model_takes_another_branch():
    model = Function(lambda m, x: m.fc(-x if x.shape[1] == 100 else x), fc=nn.Linear(4, 2))
    sim, x = compiled(model, torch.randn(8, 6, 4), WIDE), torch.randn(2, 100, 4)
    assert relative_error(sim(x[:, 1:]), model(x[:, 1:])) < 2e-3
    with pytest.raises(OperandError, match="takes at most 99"):
        sim(x)
