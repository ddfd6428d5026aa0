"""Costs, energy tables, and errors with planted causes."""

import json

import pytest
import torch
from torch import nn

import hwsim
from hwsim.errors import DataError, ModelError
from hwsim.explore.costs import costs
from hwsim.explore.energy import EnergyTable, read_energy
from hwsim.explore.error_sources import error_sources
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset

IMAGES = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
DATA = Dataset.from_arrays(IMAGES.numpy())


class Mixed(nn.Module):
    """Each way in which a layer reaches the array."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 10, 3, stride=2, padding=1), nn.Linear(9, 9)
        self.left = nn.Parameter(torch.randn(10, 10))

    def forward(self, x):
        x = self.left @ self.fc(self.conv(x).relu().flatten(2))
        return (x @ x.transpose(1, 2)).flatten(1)


@pytest.fixture(scope="module")
def on():
    torch.manual_seed(0)
    capture = Capture(Mixed(), [IMAGES])
    return lambda overrides=None, preset="int8": simulation(capture, hwsim.accelerator(preset, overrides))


@pytest.mark.parametrize(
    ("dataflow", "inputs", "weights", "sums"),
    # m = 9, k = 27 and n = 10, on 4 rows and 8 columns.
    [("ws", 243 * 2, 270, 90 * 13), ("os", 243 * 2, 270 * 3, 90), ("is", 243, 270 * 2, 90 * 13)],
)
def test_counts(on, dataflow, inputs, weights, sums):
    array = {"array": {"rows": 4, "cols": 8, "dataflow": dataflow}}
    sim = on(array | {"weights.format": "int4", "accumulator.bits": 24})
    counted = costs(sim)
    conv = counted.layers[0]
    assert (conv.input_traffic_bits, conv.weight_traffic_bits) == (8 * inputs, 4 * weights)
    assert conv.sum_traffic_bits == 24 * sums
    assert (conv.bits_stored, conv.bit_operations) == (270 * 4 + 10 * 32, 2430 * 32)
    assert (counted.layers[-1].bits_stored, counted.layers[-1].bit_operations) == (0, 900 * 64)
    assert counted.total.utilization == pytest.approx(sim.report().macs / sim.report().cycles / 32)


def test_conversions_are_those_that_a_run_makes(on):
    sim = on({"macro.active_rows": 8, "adc.range": "full"}, "sram-imc")
    sim(IMAGES)
    made = [(layer.conversions or 0) // len(IMAGES) for layer in sim.report().layers]
    assert [layer.adc_conversions for layer in costs(sim).layers] == made == [23040, 11520, 11520, 0]


def test_energy(on):
    counted = costs(on(), EnergyTable({"mac": 2, "weight_bit": 0.5}))
    assert counted.layers[0].energy == 2 * 2430 + 0.5 * 270 * 8
    assert counted.total.energy == sum(layer.energy for layer in counted.layers)
    assert counted.unpriced == [
        "bit_operation",
        "cycle",
        "input_bit",
        "sum_bit",
        "sram_bit",
        "dram_bit",
        "vector_element",
    ]
    with pytest.raises(DataError, match="unmodelled"):
        costs(on({"array.timing": "unmodelled"}), EnergyTable({"cycle": 1}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "mac: 0.25 pJ\nadc_conversion: 2e3 fJ"),
        ("a.yml", "unit: pJ\nMAC: .25  # ours\nADC conversions: 2"),
        ("a.csv", "event,energy,unit\nmac,250,fJ\nadc_conversion,0.002,nJ"),
        ("a.csv", "Our chip;\r\n\r\nEnergy (pJ);Event\r\n0,25;mac\r\n;\r\n2;adc_conversion\r\n"),
        ("a.tsv", "mac\t0.25pJ\nadc_conversion\t2e-6 µJ"),
    ],
)
def test_energy_tables(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    table = read_energy(tmp_path / name)
    assert table.unit == "J"
    assert table.costs == pytest.approx({"mac": 0.25e-12, "adc_conversion": 2e-12}, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "mac: 1\ncylce: 2", "line 2: unknown event 'cylce'; did you mean 'cycle'"),
        ("a.yaml", "mac: 1\nmacs: 2", "line 2: mac is given twice"),
        ("a.yaml", "mac: 1 pJ\ncycle: 2", "line 2: this cost has no unit"),
        ("a.yaml", "mac: -1", "a number from 0"),
        ("a.yaml", "mac: 1 mW", "the unit 'mw'"),
        ("a.yaml", "mac: [1", "line 1"),
        ("a.yaml", "pe_area: 400", "line 1: pe_area needs its unit, um2 or mm2"),
        ("a.yaml", "mac: 1 pJ * weigth_bits", "did you mean 'weight_bits'"),
        ("a.yaml", "mac: 1 pJ * rows + 3", "put the sum in 'rows . 3' in brackets"),
        ("a.yaml", "mac: 1 pJ * rows.real", "may hold only numbers, names"),
        ("a.yaml", "mac: 1 pJ * (rows", "is no formula"),
        ("a.csv", "event;energy\nmac;1,250", "decimals or thousands"),
        ("a.csv", "event;energy\nmac;0,25\ncycle;1.500", "line 3: '1.500' has a point"),
        ("a.csv", "event,energy\nmac,0,25", "line 2 has more cells"),
        ("a.csv", "event,Energy (P J)\nmac,1", "line 1: the unit in"),
        ("a.csv", "event,energy [1e-12 J]\nmac,1", "line 1: the unit in"),
        ("a.csv", "event,energy (10^-3 pJ)\nmac,1", "line 1: the unit in"),
        ("a.csv", "event,energy", "prices no event"),
        ("a.csv", "", "start with the header"),
    ],
)
def test_bad_energy_tables(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(DataError, match=message):
        read_energy(tmp_path / name)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"weights.format": "int3"}, "weights"),
        ({"inputs.format": "int3"}, "inputs"),
        ({"inputs.format": "int3", "inputs.dynamic": True, "inputs.granularity": "token"}, "inputs"),
        ({"accumulator.bits": 15}, "accumulation"),
        ({"array.compute": "analog", "adc.bits": 4}, "analog"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*biases do not fit")
def test_a_planted_error_is_found_in_its_layer_alone(on, rule, cause):
    found = error_sources(on({"layers": {"fc": rule}}), DATA)
    (planted,) = (layer for layer in found if layer.name == "fc")
    assert (planted.rank, planted.cause) == (1, cause)
    assert getattr(planted, f"{cause}_db") < 30
    assert (planted.analog_db is None) == (cause != "analog")
    assert all(layer.total_db > 33 and layer.analog_db is None for layer in found if layer is not planted)


def test_a_bit_of_weights_is_worth_six_decibels(on):
    coarse, fine = (error_sources(on({"weights.format": f"int{bits}"}), DATA) for bits in (6, 10))
    assert fine[0].weights_db - coarse[0].weights_db == pytest.approx(24.3, abs=2)
    assert fine[0].inputs_db == coarse[0].inputs_db
    # The last layer has no weights, sums exactly, and its error is the model's.
    assert (fine[-1].weights_db, fine[-1].accumulation_db) == (None, None)
    assert fine[-1].output_db == pytest.approx(fine[-1].total_db, abs=0.01)


def test_errors_need_the_float_model(on):
    with pytest.raises(ModelError, match="saved program"):
        error_sources(Simulation(on().program), DATA)


def test_command(hwsim_cli, tmp_path):
    (tmp_path / "energy.yaml").write_text("mac: 2 pJ")
    line = f"run digits-resnet --limit 2 --calibration-limit 8 --errors --energy {tmp_path}/energy.yaml"
    document = json.loads(hwsim_cli(f"{line} --json").out)
    assert document["costs"]["total"]["energy"] == pytest.approx(2e-12 * document["macs"], rel=1e-9, abs=0)
    assert sorted(layer["rank"] for layer in document["errors"]) == list(range(1, 11))
    assert "counted as free: bit_operation, cycle" in hwsim_cli(line).out
