"""Patterns go to a simulated bench, and its codes come back as a spec that predicts the chip."""

import json
import runpy

import numpy as np
import pytest

from hwsim.spec import load_spec
from hwsim.spec.arrays import array_of
from hwsim.verify.exports import open_export
from tests.support import ROOT


def test_the_fitted_spec_predicts_its_chip_and_no_other(tmp_path):
    found = runpy.run_path(str(ROOT / "examples" / "bench_loop.py"))["run"](tmp_path)
    assert found.fitted.holds(found.on_the_chip)
    assert found.fitted.margin < 0.03
    assert not found.unfitted.holds(found.on_the_chip)
    assert (found.accepts_the_chip, found.accepts_another) == (True, False)


def test_dumps_of_the_patterns_find_each_column_of_each_macro(tmp_path, hwsim_cli):
    macro = "--set array.rows=32 --set array.cols=7 --set macro.count=2 --set macro.active_rows=16"
    formats = "--set inputs.format=uint2 --set weights.format=int3 --set adc.bits=4"
    assert hwsim_cli(f"export --characterize --hw sram-imc {macro} {formats} --as npy --out {tmp_path}/v").status == 0
    gain = np.random.default_rng(0).uniform(0.8, 1.1, (2, 7))
    gain[1, 4] = 0
    (tmp_path / "dumps").mkdir()
    for case in open_export(tmp_path / "v").cases:
        chip = case.spec.updated({"columns.gain": gain, "reads.noise": 0.5})
        np.save(tmp_path / "dumps" / f"{case.name}_adc_codes.npy", case.workload().on(chip).sums().conversions.codes())

    fitted = hwsim_cli(f"fit {tmp_path}/v {tmp_path}/dumps --out {tmp_path}/chip.yaml --json")
    assert (fitted.status, fitted.err) == (0, "")
    found = json.loads(fitted.out)
    assert found["faults"] == [{"macro": 1, "column": 4, "kind": "dead"}]
    assert found["sigma"] == pytest.approx(0.5, rel=0.05)
    assert array_of(load_spec(tmp_path / "chip.yaml").columns.gain)[:, :6] == pytest.approx(gain[:, :6], abs=0.02)
