"""A report counts what the samples did, whatever batches they ran in."""

import pytest
import torch
from torch import nn

import hwsim


@pytest.mark.parametrize(("preset", "settings"), [("int8", {"accumulator.bits": 16}), ("pcm", {"adc.bits": 4})])
@pytest.mark.parametrize("samples", [5, 6])
def test_the_repeats_that_fill_a_fixed_batch_are_not_counted(preset, settings, samples):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16)), torch.randn(8, 8)
    free, fixed = (
        hwsim.compile(source, hwsim.accelerator(preset, settings), [x])
        for source in (model, torch.export.export(model, (x[:4],)))
    )
    counts = []
    for sim in (free, fixed):
        sim(3 * x[:samples])
        report = sim.report()
        [layer], clipped = report.layers, [op.clipped for op in report.off_array]
        counts.append((layer.overflows, layer.conversions, layer.adc_clipped, layer.clipped, clipped))
    assert counts[0] == counts[1]
    assert counts[0][0] or counts[0][2]
