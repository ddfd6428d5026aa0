"""What the columns of a table mean: units wherever they stand, counts, and a logic analyzer's radixes."""

import json

import numpy as np
import pytest

from hwsim.errors import DataError, OperandError
from hwsim.explore.energy import read_energy
from hwsim.verify.fitting import fit
from hwsim.verify.measurements import Reading, read_measurement, read_table
from hwsim.verify.words import Word

TIMES, TARGETS = np.repeat([1.0, 10.0], 80), np.tile([10.0, 30.0], 80)
READS = TARGETS + np.tile([-1, -1, 1, 1], 40) - 0.5
IDEAL = np.tile(np.arange(-80, 81, 2), 10)
LEVEL = 1.1 * IDEAL + 3 + np.random.default_rng(0).normal(0, 5, IDEAL.shape)
CODE = np.clip(np.round(LEVEL / 12) + 5, 0, 10).astype(int)


@pytest.fixture
def written(tmp_path):
    def write(top, rows=(), name="table.csv"):
        (tmp_path / name).write_text("\n".join([top, *rows]) + "\n", encoding="utf-8")
        return tmp_path / name

    return write


def cell_rows(form):
    return [
        form.format(t=t, ms=1e3 * t, g=g, ns=1e3 * g, kohm=1e3 / g, mohm=1 / g, target=target)
        for t, g, target in zip(TIMES, READS, TARGETS, strict=True)
    ]


def assert_planted(found, seconds):
    assert found.times == pytest.approx([seconds, 10 * seconds])
    assert found.levels.tolist() == [10, 30]
    assert found.shifts == pytest.approx(np.full((2, 2), -0.5))


@pytest.mark.parametrize(
    ("heading", "seconds"),
    [
        ("Time (hours)", 3600),
        ("time [h]", 3600),
        ("time_min", 60),
        ("Time in days", 86400),
        ("t / ms", 1e-3),
        ("t (µs)", 1e-6),
        ("TIME (MSEC)", 1e-3),
        ("timeMs", 1e-3),
        ("hours", 3600),
        ("time", 1),
    ],
)
def test_a_heading_states_the_unit_of_time(written, heading, seconds):
    path = written(f"{heading},G (uS),target (uS)", cell_rows("{t},{g},{target}"))
    assert_planted(fit(path, "rram", columns={"time": heading}), seconds)
    if heading != "timeMs":
        assert_planted(fit(path, "rram"), seconds)


@pytest.mark.parametrize(
    ("top", "form", "flags", "seconds"),
    [
        ("hours since programming,g_uS,target_uS", "{t},{g},{target}", {"columns": {"time": "1"}}, 3600),
        ("time,g,target\n[h],[uS],[uS]", "{t},{g},{target}", {}, 3600),
        ("time,g,target\n[h],[uS],[uS]", "{t},{g},{target}", {"unit": "µS", "time_unit": "hours"}, 3600),
        ("Wafer 7\ncell,time,g,target\nUnits,minutes,nS,uS", "0,{t},{ns},{target}", {}, 60),
        ("time,g (uS),target (uS)\nms,,", "{t},{g},{target}", {}, 1e-3),
        ("time g target\nh uS uS", "{t} {g} {target}", {}, 3600),
        ("time,R (kΩ),target", "{t},{kohm},{target}", {"unit": "uS"}, 1),
        ("time,R (MOhm),target_uS", "{t},{mohm},{target}", {}, 1),
        ("time,unit,g,unit,target,unit", "{t},ms,{ns},nS,{target},uS", {}, 1e-3),
        ("time,g,target,units", "{t},{g},{target},uS", {}, 1),
        ("time,g_uS,target_uS,units", "{t},{g},{target},h", {}, 3600),
        ("time_unit,g unit,time,g,target_uS", "us,nS,{t},{ns},{target}", {}, 1e-6),
        ("time,,g_uS,target_uS", "{t},days,{g},{target}", {}, 86400),
        ("time,g_uS,target_uS,pulse,pulse_unit", "{t},{g},{target},5,ns", {}, 1),
        ("unit,time,g_uS,target_uS,temp,unit", "A3,{t},{g},{target},85,C", {}, 1),
        ("# 10 ms pulses, G in uS\ntime,g_uS,target_uS", "{t},{g},{target}", {}, 1),
        ("# in hours\ntime,g,target", "{t},{g},{target}", {"unit": "uS", "time_unit": "h"}, 3600),
    ],
)
def test_the_units_of_cell_reads_count_wherever_they_stand(written, top, form, flags, seconds):
    assert_planted(fit(written(top, cell_rows(form)), "rram", **flags), seconds)


def test_each_row_may_have_its_own_unit(written):
    rows = [
        *cell_rows("{ms},ms,{g},{target}")[::3],
        *(x for k, x in enumerate(cell_rows("{t},s,{g},{target}")) if k % 3),
    ]
    found = fit(written("time,unit,g_uS,target_uS", rows), "rram")
    assert_planted(found, 1)
    assert "not used" not in str(found.notes)


def test_arrays_take_the_given_units(tmp_path):
    arrays = {"time": TIMES, "conductance": READS * 1e-6, "target": TARGETS * 1e-6}
    assert_planted(fit(arrays, "rram", unit="S", time_unit="h"), 3600)
    np.savez(tmp_path / "cells.npz", **arrays, time_unit="ms")
    with pytest.raises(DataError, match=r"mentions 'ms'.*--time-unit"):
        fit(tmp_path / "cells.npz", "rram", unit="S")


def test_the_flags_for_units(written, hwsim_cli):
    path = written("time,g,target", cell_rows("{t},{g},{target}"))
    assert json.loads(hwsim_cli(f"fit {path} --hw rram --unit uS --time-unit min --json").out)["times"] == [60, 600]


@pytest.mark.parametrize(
    ("top", "form", "flags", "message"),
    [
        ("time (fortnights),g_uS,target_uS", "{t},{g},{target}", {"columns": {"time": "1"}}, "'fortnights', is not"),
        ("time (10^3 s),g_uS,target_uS", "{t},{g},{target}", {"columns": {"time": "1"}}, "not one of time"),
        ("time (V),g_uS,target_uS", "{t},{g},{target}", {"time_unit": "s"}, "'V', is not one of time"),
        ("time,g_uA,target_uS", "{t},{g},{target}", {"unit": "uS"}, "'uA', is not one of conductance"),
        ("time,g (uS/cm),target_uS", "{t},{g},{target}", {"columns": {"conductance": "2"}}, "'uS/cm', is not"),
        ("time,r (mohm),target_uS", "{t},{g},{target}", {}, "'mohm', is not"),
        ("time,g,target\nStunden,uS,uS", "{t},{g},{target}", {}, "'Stunden', is not"),
        ("time_s,g,target\n[h],[uS],[uS]", "{t},{g},{target}", {}, "both s and h"),
        ("time,g_uS,target_uS", "{t},{g},{target}", {"unit": "mS"}, "both uS and mS"),
        ("time,g_uS,target_uS", "{t},{g},{target}", {"time_unit": "parsec"}, "'parsec', is not"),
        ("time,unit,g_uS,target_uS", "{t},moons,{g},{target}", {}, "'moons', is not"),
        ("g,target,time,unit", "{g},{target},{t},uS", {"unit": "uS"}, "not of which column"),
        ("time,g_uS,target_uS,pulse,unit", "{t},{g},{target},5,ns", {}, "not of which column"),
        ("Times in hours\ntime,g_uS,target_uS", "{t},{g},{target}", {}, "mentions 'hours'"),
        ("time,g_uS,target_uS\n# ms,uS,uS", "{t},{g},{target}", {}, "mentions 'ms'"),
        ("cell time g target\nms uS uS", "0 {t} {g} {target}", {"unit": "uS"}, "mentions 'ms'"),
        ("time,resistance,target", "{t},{g},{target}", {"unit": "uS"}, "resistance cannot be in siemens"),
        ("time,g,target", "{t},{g},{target}", {"unit": "S"}, "levels reach 3e.07 µS"),
        ("time,g_uS,target_uS", "170000000{t},{g},{target}", {}, "are dates"),
    ],
)
def test_a_unit_in_doubt_is_refused(written, top, form, flags, message):
    with pytest.raises(DataError, match=message):
        fit(written(top, cell_rows(form)), "rram", **flags)


@pytest.mark.parametrize(
    "text",
    [
        "event,energy,units\nmac,1,pJ\nsum_bit,20,fJ",
        "Energy unit,event,energy\npJ,mac,1\nfJ,sum_bit,20",
        "event,cost,note,dimension\nmac,1,ours,picojoules\nsum_bit,20,,femtojoules",
        "event,energy,unit\nmac,1,pJ/MAC\nsum_bit,20,fJ per bit",
        "event,energy\n-,[pJ]\nmac,1\nsum_bit,0.02",
        "event,energy / pJ\nmac,1\nsum_bit,20 fJ",
        "event,energy_pJ_per_op\nmac,1\nsum_bit,0.02",
        "event,Energy per event (typical) [fJ]\nmac,1000\nsum_bit,20",
    ],
)
def test_the_units_of_energy_count_wherever_they_stand(written, text):
    table = read_energy(written(text))
    assert (table.unit, table.costs) == ("J", pytest.approx({"mac": 1e-12, "sum_bit": 2e-14}, rel=1e-9, abs=0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("event,energy (pJ),units\nmac,1,fJ", "line 2: .*both pJ and fJ"),
        ("event,energy,units\nmac,1,pJ\ncycle,1,mW", "line 3: .*'mW', is not"),
        ("event,energy,unit,unit\nmac,1,pJ,fJ", "two columns hold the unit"),
        ("event,energy (pJ/byte)\nsum_bit,1", "sum_bit is per byte"),
        ("event,energy_mW\nmac,1", "'mW', is not"),
        ("event,energy\n,kWh\nmac,1", "'kWh', is not"),
    ],
)
def test_an_energy_in_doubt_is_refused(written, text, message):
    with pytest.raises(DataError, match=message):
        read_energy(written(text))


def adc_rows(*columns):
    return [",".join(map(str, row)) for row in zip(*columns, strict=True)]


ROWS = np.arange(len(IDEAL))
PAIRS, COUNTS = np.unique(np.column_stack([IDEAL, CODE]), axis=0, return_counts=True)


@pytest.mark.parametrize("heading", ["n", "count"])
@pytest.mark.parametrize("numbers", [ROWS, ROWS + 1, 7 * ROWS, ROWS % 81, np.random.default_rng(0).permutation(ROWS)])
def test_row_numbers_are_no_counts(written, heading, numbers):
    found = fit(written(f"{heading},ideal,code", adc_rows(numbers, IDEAL, CODE)), "xnor-sram").to_dict()
    assert (found["reads"], found["gain"]) == (len(IDEAL), fit({"ideal": IDEAL, "code": CODE}, "xnor-sram").gain)


def test_a_vague_heading_is_a_count_only_in_a_histogram(written):
    def reads(path, **columns):
        return fit(path, "xnor-sram", columns=columns).to_dict()["reads"]

    assert reads(written("ideal,code,n", adc_rows(*PAIRS.T, COUNTS))) == len(IDEAL)
    with pytest.raises(DataError, match=r"'n' may or may not count.*count=3 or --columns count=none"):
        reads(path := written("ideal,code,n", adc_rows(IDEAL, CODE, ROWS // 81)))
    assert reads(path, count="none") == len(IDEAL)
    with pytest.raises(DataError, match="'frequency' may or may not count"):
        reads(path := written("ideal,code,frequency", adc_rows(*PAIRS.T, COUNTS)))
    assert reads(path, count="frequency") == len(IDEAL)
    assert reads(written("ideal,code (LSB),temperature", adc_rows(IDEAL, CODE, 20 + ROWS % 3))) == len(IDEAL)


@pytest.mark.parametrize(
    ("top", "ideal", "message"),
    [
        ("ideal (mV),code", IDEAL, "'mV', is not one of an ideal sum"),
        ("ideal,code\n[LSB],[LSB]", IDEAL, "'LSB', is not one of an ideal sum"),
        ("ideal,code (hex)", IDEAL, "'hex', is not one of a code"),
        ("expected,measured", np.clip(IDEAL // 12 + 5, 0, 10), "'expected' may hold codes"),
        ("bitcount,code", IDEAL // 2 + 128, "counts of matching bits"),
    ],
)
def test_a_column_that_may_hold_something_else_is_refused(written, top, ideal, message):
    with pytest.raises(DataError, match=message):
        fit(written(top, adc_rows(ideal, CODE)), "xnor-sram")


def test_an_option_that_cannot_act_is_refused(written):
    with pytest.raises(OperandError, match="--name does nothing"):
        fit(written("ideal,code", adc_rows(IDEAL, CODE)), "xnor-sram", name="code")
    with pytest.raises(OperandError, match="--columns does nothing"):
        fit({"ideal": IDEAL, "code": CODE}, "xnor-sram", columns={"ideal": "code"})


ILA = "Sample in Buffer,Sample in Window,TRIGGER,{}\nRadix - UNSIGNED,UNSIGNED,UNSIGNED,{}"


@pytest.mark.parametrize("name", ["top/y[7:0]", "top/y", "y", "y[7:0]", "4"])
@pytest.mark.parametrize(
    ("radix", "words"),
    [
        ("HEX", "10 11 90"),
        ("UNSIGNED", "16 17 144"),
        ("SIGNED", "16 17 -112"),
        ("OCTAL", "020 021 220"),
        ("BINARY", "00010000 00010001 10010000"),
    ],
)
def test_an_ila_capture_states_each_radix(written, name, radix, words):
    path = written(
        ILA.format("top/y[7:0],z[3:0]", f"{radix},HEX"), [f"{k},{k},0,{x},f" for k, x in enumerate(words.split())]
    )
    assert read_measurement(path, Word(8), Reading(name=name)).stored.tolist() == [16, 17, -112]
    assert read_table(path).numbers(name, signed=True).tolist() == [16, 17, -112]


@pytest.mark.parametrize("row", ["UNSIGNED,HEX", "[ns],[hex]", "-,hex"])
def test_so_may_any_row_under_the_header(written, row):
    table = read_table(written(f"time,y\n{row}", ["10,10", "20,11"]))
    assert (table.numbers("time").tolist(), table.numbers("y").tolist()) == ([10, 20], [16, 17])


def test_an_ila_capture_needs_a_name_and_a_radix_of_numbers(written):
    path = written(ILA.format("y[7:0]", "ASCII"), ["0,0,0,1", "1,1,0,2"])
    with pytest.raises(DataError, match="give --name"):
        read_measurement(path, Word(8), count=8)
    with pytest.raises(DataError, match="radix 'ASCII'; export it as HEX"):
        read_measurement(path, Word(8), Reading(name="y"))


def test_an_ila_capture_is_a_log(written):
    rows = [f"{k},{k},0,{x % 1024:03x},{code:x}" for k, (x, code) in enumerate(zip(IDEAL, CODE, strict=True))]
    found = fit(written(ILA.format("top/ideal[9:0],top/code[3:0]", "HEX,HEX"), rows), "xnor-sram")
    assert found.gain == fit({"ideal": IDEAL, "code": CODE}, "xnor-sram").gain
