"""Fits recover what was planted, by this file's own model of a column, and say when they explain nothing."""

import json
import re

import numpy as np
import pytest

import hwsim
from hwsim.errors import DataError
from hwsim.spec import load_spec
from hwsim.spec.arrays import array_of
from hwsim.verify.fitting import fit

SUMS = np.arange(-90, 91, 2)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def convert(y):
    return np.clip(np.floor((y + 60) / 12 + 0.5), 0, 10).astype(int)


def bench(rng, repeats, gain=1.0, offset=0.0, sigma=4.0, bow=0.0, bend=0.0):
    """Reads by column, if a setting has a number for each."""
    ideal = np.tile(SUMS, repeats)[:, None]
    y = gain * ideal + offset
    u = np.clip(y / 60, -1, 1)
    y = y + (1 - u**2) * (bow + bend * u)
    log = {"ideal": ideal, "code": convert(y + sigma * rng.normal(size=np.broadcast(y, sigma).shape))}
    return log | ({"column": np.arange(log["code"].shape[1])} if log["code"].shape[1] > 1 else {})


def saved(path, log):
    columns = [x.ravel() for x in np.broadcast_arrays(*log.values())]
    path.write_text("\n".join(",".join(map(str, row)) for row in [log, *zip(*columns, strict=True)]), "utf-8")
    return path


def test_noise_below_a_step_is_found_through_steps_and_clipping(rng):
    found = fit(bench(rng, 200, gain=1.3, offset=-5, sigma=2), "xnor-sram").to_dict()
    assert [found[key] for key in ("gain", "offset", "sigma")] == pytest.approx([1.3, -5, 2], rel=0.04)
    assert (found["adequate"], found["nonlinear"], found["bow"]) == (True, False, 0)
    assert found["measured"] == [[-90, 90]]


def test_standard_errors_are_the_scatter_of_the_estimates(rng):
    columns = fit(bench(rng, 20, gain=np.full(64, 0.9), offset=3, sigma=5), "xnor-sram").to_dict()["columns"]
    for key, planted in {"gain": 0.9, "offset": 3, "sigma": 5}.items():
        assert 0.75 < np.sqrt(np.mean([((x[key] - planted) / x["errors"][key]) ** 2 for x in columns])) < 1.3


def test_equal_columns_share_one_model(rng):
    found = fit(bench(rng, 5, gain=np.full(64, 0.9)), "xnor-sram")
    assert found.spec.columns.gain == pytest.approx(0.9, abs=0.005)


def test_nonlinearity(rng):
    spec = fit(bench(rng, 300, gain=0.95, bow=4, bend=-6), "xnor-sram").spec
    assert (spec.columns.bow, spec.columns.bend, spec.reads.noise) == pytest.approx((4, -6, 4), rel=0.15)


def test_planted_columns_and_faults_are_recovered(rng):
    gain, offset = rng.normal(1, 0.08, 64), rng.normal(0, 5, 64)
    gain[3] = offset[3] = 0
    log = bench(rng, 20, gain, offset)
    codes = log["code"]
    codes[:, 10], codes[:, 11], codes[:, 20] = 5, 9, rng.permutation(codes[:, 20])
    codes[:, 21] = np.array([0, 8, 4, 3, 2, 10, 6, 7, 1, 9, 5])[codes[:, 21]]
    found = fit(log, load_spec("xnor-sram", {"columns.gain_spread": 0.1, "cells.mismatch": 0.1}))

    faults = {fault["column"]: fault["kind"] for fault in found.to_dict()["faults"]}
    assert faults == {3: "dead", 10: "dead", 11: "stuck", 20: "scrambled", 21: "scrambled"}
    sound, spec = ~np.isin(np.arange(64), list(faults)), found.spec
    assert found.adequate
    assert (found.gain, found.sigma) == pytest.approx((gain[sound].mean(), 4), rel=0.01)
    gains, offsets, noise = map(array_of, (spec.columns.gain, spec.columns.offset, spec.reads.noise))
    assert gains[sound] == pytest.approx(gain[sound], abs=0.02)
    assert offsets[sound] == pytest.approx(offset[sound], abs=0.7)
    assert (gains[[3, 10, 11]].tolist(), convert(offsets[[3, 10, 11]]).tolist()) == ([0, 0, 0], [5, 5, 9])
    assert noise[20] > 30
    assert spec.columns.gain_spread == spec.cells.mismatch == 0
    assert "5 faulty columns" in spec.evidence


def test_tables_by_macro_and_column(rng):
    offsets = np.array([0, 24, -24, 0])
    log = bench(rng, 30, offset=offsets, sigma=1) | {"column": [0, 1, 0, 1], "macro": [0, 0, 1, 1]}
    spec = fit(log, load_spec("xnor-sram", {"array.cols": 2, "macro.count": 2}), tabular=True).spec
    assert array_of(spec.adc.table)[:, :, list(SUMS).index(0)].argmax(-1).tolist() == [[5, 7], [3, 5]]
    assert spec.reads.noise == 0


def test_thresholds_and_slices_with_ranges_of_their_own(rng):
    thresholds, ideal = [-40, -15, -5, 5, 15, 40], np.tile(SUMS, 100)
    log = {"ideal": ideal, "code": np.digitize(1.1 * ideal + 2 + 3 * rng.normal(size=ideal.shape), thresholds)}
    found = fit(log, load_spec("xnor-sram", {"adc.thresholds": thresholds}))
    assert (found.gain, found.offset, found.sigma) == pytest.approx((1.1, 2, 3), rel=0.1)

    ranges = {"weights.format": "int2", "adc.bits": 4, "adc.low": 0, "adc.high": [60, 120], "array.cols": 2}
    ideal = np.tile(np.arange(130), 50)[:, None]
    codes = np.clip(np.rint((0.9 * ideal + 2 * rng.normal(size=(len(ideal), 2))) / [4, 8]), 0, 15)
    found = fit({"ideal": ideal, "code": codes, "column": [0, 1]}, load_spec("sram-imc", ranges))
    assert (found.gain, found.sigma) == pytest.approx((0.9, 2), rel=0.04)


def test_a_comparator_has_offsets_and_noise_but_no_gain(rng):
    ideal, offsets = np.tile(SUMS, 40)[:, None], rng.normal(0, 8, 64)
    codes = ideal + offsets + 5 * rng.normal(size=(len(ideal), 64)) > 0
    found = fit({"ideal": ideal, "code": codes, "column": np.arange(64)}, load_spec("xnor-sram", {"adc.levels": 2}))
    assert array_of(found.spec.columns.offset) == pytest.approx(offsets, abs=1.5)
    assert (found.gain, found.sigma, found.to_dict()["errors"]["gain"]) == (1, pytest.approx(5, rel=0.03), None)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda rng, s, z: 0 * s + 5, "do not follow"),
        (lambda rng, s, z: 0 * s, "do not follow"),
        (lambda rng, s, z: rng.permutation(convert(s)), "do not follow"),
        (lambda rng, s, z: 10 - convert(s + 4 * z), "do not follow"),
        (lambda rng, s, z: convert(s + 12 * np.sign(z)), "misfit"),
        (lambda rng, s, z: convert(s + 8 * np.sin(s / 6) + 3 * z), "misfit"),
    ],
    ids=["constant", "zeros", "shuffled", "inverted", "bimodal", "rippled"],
)
def test_inadequate_models_say_so(rng, spoil, why):
    ideal = np.tile(SUMS, 100)
    found = fit({"ideal": ideal, "code": spoil(rng, ideal, rng.normal(size=ideal.shape))}, "xnor-sram")
    assert not found.adequate
    assert why in json.dumps(found.to_dict(), allow_nan=False)
    assert "NOT adequate" in found.spec.evidence


def test_a_table_is_adequate_where_the_gaussian_is_not(rng):
    ideal = np.tile(SUMS, 300)
    log = {"ideal": ideal, "code": convert(ideal + rng.choice([-12, 12], ideal.shape))}
    assert [fit(log, "xnor-sram", tabular=tabular).adequate for tabular in (False, True)] == [False, True]


def test_small_logs_of_a_sound_chip_are_adequate(rng):
    assert all(fit(bench(rng, 1, sigma=6), "xnor-sram").adequate for _ in range(20))


def test_one_wild_read_does_not_set_the_noise(rng):
    log = bench(rng, 20, sigma=2)
    log["code"][0] = 10
    assert fit(log, "xnor-sram").sigma == pytest.approx(2, rel=0.1)


def test_noiseless_logs(rng):
    exact = fit(bench(rng, 2, gain=np.ones(64), sigma=0), "xnor-sram")
    assert (exact.gain, exact.offset, exact.sigma, exact.adequate) == (1, 0, 0, True)
    log = bench(rng, 2, gain=np.linspace(0.8, 1.2, 64), offset=3.1, sigma=0)
    found = fit(log, "xnor-sram")
    line = array_of(found.spec.columns.gain) * log["ideal"] + array_of(found.spec.columns.offset)
    assert (found.sigma, found.adequate) == (0, True)
    assert np.array_equal(convert(line), log["code"])


def test_gaps_in_the_sums_stay_unmeasured(rng):
    log = bench(rng, 10)
    kept = np.abs(log["ideal"] - 20) >= 20
    spec = fit({key: x[kept] for key, x in log.items()}, "xnor-sram").spec
    assert array_of(spec.adc.measured).tolist() == [[-90, 0], [40, 90]]


def test_chips_give_spreads_and_conditions_are_chosen(rng):
    logs = [bench(rng, 4, rng.normal(1, 0.05, 64), rng.normal(0, 3, 64), sigma) for sigma in (4, 4, 4, 8)]
    log = logs[0] | {"code": np.stack([one["code"] for one in logs])}
    log |= {"chip": np.array([*"abca"])[:, None, None], "condition": np.array(["25C"] * 3 + ["85C"])[:, None, None]}
    found = fit(log, "xnor-sram")
    assert [round(group["sigma"]) for group in found.to_dict()["groups"]] == [4, 8, 4, 4]
    with pytest.raises(DataError, match="give --condition, and choose from 25C, 85C"):
        _ = found.spec
    columns = fit(log, "xnor-sram", condition="25C").spec.columns
    assert (columns.gain, columns.gain_spread, columns.offset_spread) == pytest.approx((1, 0.05, 3), rel=0.15)


def test_the_command_takes_a_log_or_its_histogram(rng, tmp_path, hwsim_cli):
    log = bench(rng, 8, gain=1.1)
    pairs, counts = np.unique(np.hstack([log["ideal"], log["code"]]), axis=0, return_counts=True)
    name = "no: {a} #1"
    histogram = {"Ideal Sum": pairs[:, 0], "ADC code": pairs[:, 1], "Hits": counts, "die": name}
    files = saved(tmp_path / "raw.csv", log), saved(tmp_path / "counts.csv", histogram)
    raw, counted = (json.loads(hwsim_cli(f"fit {path} --hw xnor-sram --json").out) for path in files)
    assert raw | {"chip": name} == counted
    assert raw["gain"] == pytest.approx(1.1, abs=0.02)

    line = f"fit {files[1]} --hw xnor-sram --out {tmp_path}/chip.yaml"
    first, second = hwsim_cli(line), hwsim_cli(line)
    assert (first.status, second.status, hwsim_cli(f"{line} --force").status) == (0, 2, 0)
    assert "is adequate" in first.out
    spec = hwsim.accelerator(tmp_path / "chip.yaml").spec
    assert spec.reads.noise == pytest.approx(raw["sigma"], rel=1e-5)
    assert f"chip {name};" in spec.evidence

    constant = hwsim_cli(f"fit {saved(tmp_path / 'constant.csv', log | {'code': 4})} --hw xnor-sram")
    assert (constant.status, "NOT adequate" in constant.out) == (1, True)


MATRIX = "\n".join(",".join(map(str, row)) for row in np.eye(11))
CELLS = "cell,time,conductance\n1,0,5\n1,1,6"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("ideal,volts\n0,1", "", "has no column code; its columns are 'ideal', 'volts'"),
        ("0,5\n2,5", "", "no header; give --columns ideal=NUMBER,code=NUMBER"),
        ("sum,expected,code\n0,0,5", "", "could each be the ideal"),
        ("ideal,code\n0,5\n2,11", "", "line 3.*code is 11, but the ADC's codes run from 0, its lowest level, to 10"),
        ("ideal,code\n0,5.5", "", "whole number"),
        ("ideal,code\n300,5", "", "run from -256 to 256"),
        ("ideal,code,count\n0,5,-1", "", "count is -1"),
        ("ideal,code,count\n0,5,0", "", "no reads"),
        ("ideal,code,count\n0,5,99", "", "two ideal sums"),
        ("ideal,code,column\n0,5,64", "", "array.cols is 64"),
        ("ideal,code,column,macro\n0,5,0,1", "", "macro.count is 1"),
        ("ideal,code,chip\n0,5,a1", "--chip b7", "no chip 'b7'; choose from a1"),
        ("ideal,code\n0,5", "--hw int8", "int8 is digital"),
        ("ideal,code\n0,5", "--hw sram-imc", "--set adc.low"),
        ("ideal,code\n0,5", "--sums 0:4", "--sums does nothing"),
        (MATRIX, "", "11 rows.*--sums LOW:HIGH"),
        (MATRIX, "--sums 5", "--sums takes"),
        (MATRIX, "--set adc.bits=3", "11 codes in a row, but the ADC has 8"),
        (MATRIX.replace("1.0", "0.7"), "--sums -60:60", "no table of probabilities: row 1 adds up to 0.7"),
        (MATRIX.replace("1.0,0.0", "1.5,-0.5"), "--sums -60:60", "row 1 holds -0.5"),
        (CELLS, "--hw rram", "not stated; give --unit"),
        (CELLS, "--hw rram --unit uS", "1 reads after the first"),
        ("time,conductance\n1,5", "--hw rram --unit uS", "no column target or first or cell"),
    ],
    ids=lambda x: x[:24],
)
def test_bad_input_gets_one_line(tmp_path, hwsim_cli, text, flags, message):
    (tmp_path / "log.csv").write_text(text + "\n")
    found = hwsim_cli(f"fit {tmp_path}/log.csv --hw xnor-sram {flags}")
    assert (found.status, found.out, found.err.count("\n")) == (2, "", 1)
    assert re.search(message, found.err)


@pytest.mark.parametrize(("heading", "written"), [("G (µS)", lambda g: g), ("Resistance [ohm]", lambda g: 1e6 / g)])
def test_planted_drift_of_cells(rng, tmp_path, heading, written):
    target, times = np.repeat([10.0, 30.0], 500), np.array([[1.0], [100.0]])
    shifts, spreads = np.array([[-0.2, -1], [-1, -3]]), np.array([[0.3, 0.6], [1, 2]])
    g = target + shifts.repeat(500, 1) + spreads.repeat(500, 1) * rng.normal(size=(2, 1000))
    path = saved(tmp_path / "cells.csv", {"time_ms": 1000 * times, heading: written(g), "target_uS": target})
    cells = fit(path, "rram").spec.cells
    assert (array_of(cells.table_levels).tolist(), array_of(cells.table_times).tolist()) == ([10, 30], [1, 100])
    assert array_of(cells.table_shifts) == pytest.approx(shifts, rel=0.2)
    assert array_of(cells.table_spreads) == pytest.approx(spreads, rel=0.1)
    assert (cells.model, cells.drift, cells.programming_error) == ("table", 1, 0)
