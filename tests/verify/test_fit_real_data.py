"""Fits of published SRAM tables and RRAM reads, and the simulator on the specs that they give."""

import json

import numpy as np
import pytest
import torch
from scipy.io import loadmat

import hwsim
from hwsim.models.zoo import load_builtin
from hwsim.spec import load_spec
from hwsim.verify.fitting import fit

SUMS = np.arange(-256, 257, 2)
RRAM_SPREADS = [1.04, 1.80, 2.38, 2.80, 3.97]
"""Of levels 8 to 11, which are 10 to 15 µS, at 0.01, 0.1, 1, 4 and 1e5 s."""


@pytest.fixture(scope="module")
def sram(real_data):
    return real_data("imc") / "sram"


def samples(sram, each):
    table = loadmat(sram / "prob.mat")["prob"]
    counts = np.random.default_rng(0).multinomial(each, table)
    return table, {"ideal": SUMS[:, None], "code": np.arange(11), "count": counts}


def test_the_sram_table_has_its_known_noise(sram, hwsim_cli):
    assert fit(samples(sram, 400)[1], "xnor-sram").sigma == pytest.approx(7.3, rel=0.05)
    found = json.loads(hwsim_cli(f"fit {sram}/prob.mat --hw xnor-sram --json").out)
    assert (found["sigma"], found["gain"]) == pytest.approx((7.3, 1.02), rel=0.02)
    assert found["errors"] is None


def test_the_simulator_draws_the_fitted_table(sram):
    table, log = samples(sram, 20_000)
    chip = hwsim.accelerator(fit(log, "xnor-sram", tabular=True).spec)
    inputs = np.where(np.arange(256) < np.arange(257)[:, None], 1, -1)
    codes = chip.matmul(inputs, np.ones((256, 8192))).conversions.codes().reshape(257, -1)
    drawn = np.array([np.bincount(row, minlength=11) for row in codes]) / 8192
    assert np.abs(drawn - table).sum(1).max() / 2 < 0.03


def test_a_binary_network_runs_on_the_real_table(sram, digits):
    chip = hwsim.accelerator(fit(sram / "prob.mat", "xnor-sram", tabular=True).spec)
    sim = hwsim.compile(load_builtin("digits-bnn"), chip, calibration=[digits.calibration])
    logits = sim(digits.images)
    assert "not scored" in chip.spec.evidence
    assert (logits.argmax(1) == digits.labels).float().mean() > 0.93
    assert not torch.equal(logits, sim.on(hwsim.accelerator(chip.spec, {"read_seed": 1}))(digits.images))


def test_noise_grows_with_the_clock(sram):
    spec = load_spec("xnor-sram", {"adc.levels": 91, "adc.low": -45, "adc.high": 45})
    fits = [fit(sram / f"prob_{mhz}MHz_54_0C.mat", spec, sums=(-45, 45)) for mhz in (10, 40, 50)]
    # These spreads are of the middle rows, which are wider than those near the ends.
    assert [found.sigma for found in fits] == pytest.approx([2.2, 2.9, 9.4], rel=0.15)
    assert not fits[-1].adequate


def test_rram_relaxation(real_data, tmp_path, hwsim_cli):
    path, out = real_data("imc") / "rram" / "techC_relaxdata.min.tsv.gz", tmp_path / "rram.yaml"
    flags = "--hw rram --columns cell=1,time=2,conductance=4 --unit S --json"
    found = json.loads(hwsim_cli(f"fit {path} {flags} --out {out}").out)
    levels, shifts, spreads = (np.array(found[key]) for key in ("levels", "shifts", "spreads"))
    band = (levels > 10) & (levels < 15)
    assert np.sqrt((spreads[:, band] ** 2).mean(1) + shifts[:, band].var(1)) == pytest.approx(RRAM_SPREADS, rel=0.1)

    weights = np.random.default_rng(0).integers(32, 49, (128, 128))
    for time, spread in zip((0.01, 0.1, 1, 4, 1e5), RRAM_SPREADS, strict=True):
        now, first = (
            hwsim.accelerator(out, {"cells.time": time, "cells.drift": drift}).conductances(weights)[..., 0, 0]
            for drift in (1, 0)
        )
        assert (first.min(), first.max()) == pytest.approx((10, 15), rel=0.01)
        assert (now - first).std() == pytest.approx(spread, rel=0.1)
