"""Time, traffic and area with a memory, and the sweep that chooses a design by them."""

import json
import math
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hwsim
from hwsim.datapaths.timing import Sizes, Tiling
from hwsim.errors import DataError, OperandError, SpecError
from hwsim.explore.costs import costs, costs_of
from hwsim.explore.costs.profile import profile_of
from hwsim.explore.costs.schedule import Blocking, Job, blockings, timed
from hwsim.explore.energy import read_energy
from hwsim.explore.reports import write_report
from hwsim.explore.sweep import points, sweep
from hwsim.frontend.pipeline import simulation
from hwsim.models.dataset import Dataset
from hwsim.models.zoo import load_builtin, load_digits
from hwsim.spec.sections import PeArray
from tests.frontend.test_language import IDS, capture_of
from tests.support import ROOT

IMAGES, LABELS = (x[:8] for x in load_digits("test"))
DATA = Dataset.from_arrays(IMAGES, LABELS)
EXAMPLE_TABLE = ROOT / "examples/costs/45nm.yaml"
CLOCK = {"array.clock_mhz": 1000}
arrays = st.fixed_dictionaries(
    {
        "rows": st.integers(1, 12),
        "cols": st.integers(1, 12),
        "dataflow": st.sampled_from(["ws", "os", "is"]),
        "timing": st.sampled_from(["systolic", "overlapped", "broadcast"]),
    }
)


@cache
def compiled(name):
    if name == "gpt2":
        return simulation(capture_of(name), hwsim.accelerator("int8-llm"))
    return hwsim.compile(load_builtin(name), "int8", [IMAGES])


@cache
def profile(name):
    return profile_of(compiled(name))


def by_events(job, block, bits_per_cycle):
    """Go through the blocks with a clock, a DRAM channel, and a record of what each buffer holds."""
    sizes = job.tiling.sizes
    cuts = {
        x: [range(getattr(sizes, x))[i : i + getattr(block, x)] for i in range(0, getattr(sizes, x), getattr(block, x))]
        for x in "mkn"
    }
    order = "mnk" if block.is_m_outer else "nmk"
    steps = [(g, dict(zip(order, parts, strict=True))) for g, *parts in product(range(sizes.g), *map(cuts.get, order))]
    buffers, held, moved = {}, set(), []

    def transfer(start, bits):
        moved.append(bits)
        return start + bits / bits_per_cycle

    def load(start, g, at):
        inputs, weights = (g, at["m"], at["k"]), (g, at["k"], at["n"])
        if job.moves_inputs and buffers.get("inputs") != inputs and inputs not in held:
            halo = job.halo_bits if len(cuts["m"]) > 1 and not job.holds_inputs else 0
            start = transfer(start, (len(at["m"]) * job.row_bits + halo) * len(at["k"]) / sizes.k)
        if job.moves_weights and buffers.get("weights") != weights:
            start = transfer(start, len(at["k"]) * len(at["n"]) * job.weight_bits)
        buffers.update(inputs=inputs, weights=weights)
        held.update([inputs] * job.holds_inputs)
        return start

    clock, waiting = load(0, *steps[0]), 0
    for (_, at), following in zip(steps, [*steps[1:], None], strict=True):
        channel = transfer(load(clock, *following) if following else clock, waiting * job.moved_output_bits)
        tiles = Tiling(job.tiling.array, Sizes(1, *(len(at[x]) for x in "mkn")))
        for _ in range(tiles.count):
            clock += tiles.cycles_per_tile
        waiting = len(at["m"]) * len(at["n"]) if at["k"].stop == sizes.k else 0
        clock = max(clock + waiting * job.vector_cycles, channel)
    return transfer(clock, waiting * job.moved_output_bits), sum(moved)


@given(arrays, st.integers(0, 2**32))
@settings(max_examples=200)
def test_the_model_equals_a_simulation_event_by_event(array, seed):
    rng = np.random.default_rng(seed)
    tiling = Tiling(PeArray(**array), Sizes(*rng.integers(1, [6, 40, 30, 40]).tolist()))
    bits, flags = rng.uniform(0, 40, 4).tolist(), (rng.random(3) < 0.7).tolist()
    job = Job(
        tiling,
        tiling.count * tiling.cycles_per_tile,
        int(rng.integers(1, 4)),
        10 * bits[0],
        bits[1],
        bits[2],
        32,
        8,
        *flags[:2],
        bits[3],
        rng.random(),
        not flags[2],
    )
    options, bandwidth = blockings(job), 2 ** rng.uniform(0, 9)
    cycles, _, dram_bits = timed(job, options, bandwidth)
    at = rng.integers(len(cycles))
    assert (cycles[at], dram_bits[at]) == pytest.approx(
        by_events(job, Blocking(*(x[at].item() for x in options)), bandwidth)
    )


@pytest.mark.parametrize("name", ["digits-resnet", "digits-vit", "gpt2"])
@given(arrays, st.floats(3, 8), st.floats(0, 2), st.floats(-4, 6), st.booleans(), st.integers(1, 3))
@settings(max_examples=12)
def test_no_layer_beats_its_roofline_and_more_memory_never_slows_one(
    name, array, kib, more, bandwidth, is_split, batch
):
    base = compiled(name).program.spec.updated({"array": array | {"clock_mhz": 1000, "batch": batch}})

    def layers(kib, bandwidth):
        keys = ("input_kib", "weight_kib", "output_kib") if is_split else ("sram_kib",)
        return costs_of(
            profile(name), base.updated({"memory": dict.fromkeys(keys, 2**kib) | {"dram_gb_per_s": 2**bandwidth}})
        ).layers

    stall_free, own = costs_of(profile(name), base).layers, layers(kib, bandwidth)
    for better in (layers(kib + more, bandwidth), layers(kib, bandwidth + more)):
        assert all(x.cycles <= y.cycles for x, y in zip(better, own, strict=True))
    for layer, least, endless in zip(own, stall_free, layers(40, 40), strict=True):
        assert layer.cycles >= max(least.cycles, layer.dram_bits / (8 * 2**bandwidth) - 0.5)
        assert layer.cycles >= layer.macs / array["rows"] / array["cols"]
        assert (endless.cycles, endless.stall_cycles) == (least.cycles, 0)


@pytest.mark.parametrize("preset", ["int8", "sram-imc", "gemmini-ws"])
def test_with_endless_memory_the_cycles_are_the_reports(preset):
    chip = hwsim.accelerator(preset, CLOCK | {"memory": {"sram_kib": 1e9, "dram_gb_per_s": 1e9}})
    sim = simulation(compiled("digits-vit").capture, chip)
    counted = costs(sim)
    assert [layer.cycles for layer in counted.layers] == [layer.cycles for layer in sim.report().layers]
    assert (counted.total.stall_cycles, counted.total.seconds) == (0, pytest.approx(counted.total.cycles * 1e-9))


@pytest.fixture(scope="module")
def two_convolutions():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 1, 2, bias=False))
    return hwsim.compile(model, "int8", [torch.randn(2, 4, 32, 32)])


def test_a_convolution_reads_its_image_and_activations_that_fit_stay(two_convolutions):
    weights, image, between, out = (288 * 8 + 8 * 32, 64 * 8 + 8 * 32), 4 * 1024 * 8, 8 * 1024 * 8, 8 * 256 * 32
    first, second = costs(two_convolutions.on({"memory.sram_kib": 64})).layers
    assert (first.dram_bits, second.dram_bits) == (weights[0] + image, weights[1] + out)
    first, second = costs(two_convolutions.on({"memory.sram_kib": 20})).layers
    halos = math.ceil(1024 / first.block[0]) * 2 * image // 32
    assert (first.dram_bits, second.dram_bits) == (
        weights[0] + image + halos + between,
        weights[1] + between // 4 + out,
    )


def test_a_batch_shares_its_weights_and_steps_beside_the_array_take_time():
    sim = compiled("digits-vit")
    one, four, lanes = (costs(sim.on(CLOCK | x)).total for x in ({}, {"array.batch": 4}, {"array.vector_lanes": 8}))
    assert four.macs == 4 * one.macs
    assert one.dram_bits < four.dram_bits < 1.1 * one.dram_bits
    assert lanes.cycles == pytest.approx(one.cycles + one.vector_elements / 8, rel=1e-3)


def test_a_sparse_array_reads_the_kept_weights_and_their_indices():
    model = nn.Linear(64, 32, bias=False)
    model.weight.data[:, ::2] = 0
    dense = hwsim.compile(model, "int8", [torch.randn(4, 64)])
    saved = costs(dense).total.dram_bits - costs(dense.on({"sparsity.pattern": "2:4"})).total.dram_bits
    assert saved == 2048 * 8 - 1024 * (8 + 2)


def test_a_language_model_decodes_at_the_pace_of_its_weights_and_cache():
    memory = CLOCK | {"memory": {"sram_kib": 4096, "dram_gb_per_s": 0.001}}
    sim, seconds = compiled("gpt2").on(memory), []
    for length in (4, 12):
        sim(IDS[:1, :length])
        counted = costs(sim)
        assert counted.tokens["prompt_tokens"] == length
        seconds.append(1 / counted.tokens["tokens_per_second"])
    assert counted.total.bits_stored / 8e6 < seconds[0] < 1.5 * counted.total.bits_stored / 8e6
    assert seconds[1] - seconds[0] == pytest.approx(8 * sim.program.metadata["cache_bits"] / 8e6, rel=0.3)


def test_entries_follow_the_widths_and_sizes(two_convolutions, tmp_path):
    (path := tmp_path / "table.csv").write_text(
        "event,cost,unit\nmac,2 * weight_bits / 8,pJ\npe_area,100 * accumulator_bits,µm²\nsram_area,0.01,mm2", "utf-8"
    )
    counted = costs(two_convolutions.on({"memory.sram_kib": 64, "accumulator.bits": 24}), read_energy(path))
    assert counted.total.energy == pytest.approx(2e-12 * counted.total.macs, rel=1e-9, abs=0)
    assert counted.area_by_part == pytest.approx({"pe": 256 * 2400e-6, "sram": 0.64})
    with pytest.raises(DataError, match=r"the table's sram_kib needs memory\.sram_kib"):
        costs(two_convolutions, read_energy(EXAMPLE_TABLE))


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"sram_kib": 1}, r"memory.sram_kib is too small for one tile of 0, which needs \d KiB with its buffers"),
        ({"input_kib": 9, "weight_kib": 0.1, "output_kib": 9}, "memory.weight_kib is too small"),
        ({"input_kib": 9}, "give either sram_kib, or all of input_kib"),
        ({"sram_kib": "512 KiB"}, "memory.sram_kib: must be a valid number"),
        ({"dram_gb_per_s": 10}, "does nothing until array.clock_mhz is set"),
    ],
)
def test_a_memory_that_cannot_be_gets_one_line(two_convolutions, memory, message):
    with pytest.raises(SpecError, match=message):
        costs(two_convolutions.on({"memory": memory}))


GRID = {"accumulator.bits": [14, 24], "array.rows": [4, 16, 64], "memory.sram_kib": [0.01, 32, 256]}
DESIGN = {"overrides": CLOCK | {"memory.dram_gb_per_s": 4}, "energy": read_energy(EXAMPLE_TABLE)}


def test_a_sweep_simulates_each_arithmetic_once_and_chooses_within_its_limits(monkeypatch, tmp_path):
    sim, runs, evaluate = compiled("digits-resnet"), [], points.evaluate
    monkeypatch.setattr(points, "evaluate", lambda *given: runs.append(given) or evaluate(*given))
    found = sweep(sim, None, GRID, DATA, limits=["seconds < 40 µs", "loss<=1"], **DESIGN)
    assert (len(runs), len(found.failed)) == (2, 6)
    for point in (point for point in found.points if not point["error"]):
        alone = sim.on(DESIGN["overrides"] | point["settings"])
        assert point["costs"] == costs(alone, DESIGN["energy"]).to_dict()
        assert [x["cycles"] for x in point["layers"]] == [x.cycles for x in alone.report().layers]
    allowed = [x for x in found.points if not x["error"] and x["cost_figures"]["seconds"] < 40e-6 and x["loss"] <= 1]
    assert found.points[found.choice[0]] is min(allowed, key=lambda x: x["cost_figures"]["area"])
    assert "Take accumulator.bits=24 array.rows=4 memory.sram_kib=32: the least area" in repr(found)
    files = write_report(tmp_path / "s.svg", "sweep", json.loads(json.dumps(found.to_dict())))
    assert [file.stem for file in files[:3]] == ["s", "s-seconds-against-energy", "s-top1-against-accumulator-bits"]
    assert not any("rows" in file.stem for file in files)


@pytest.mark.parametrize(
    "changes", [{"partial.bits": 14}, {"faults": [{"site": "sum", "kind": "stuck_1", "pe": [1, 1], "bit": 9}]}]
)
def test_a_shape_that_changes_bits_is_simulated(changes):
    found = sweep(compiled("digits-resnet"), None, {"array.rows": [4, 16]}, DATA, overrides=changes)
    assert len({point["output_sha256"] for point in found.points}) == 2


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("seconds<2", "the limit seconds<2 needs a unit, such as ms"),
        ("secnds<2ms", "did you mean 'seconds'"),
        ("seconds>2ms", "a limit reads like seconds<2ms"),
        ("area<2mm2", "the points have no area, which needs a table with areas"),
    ],
)
def test_a_limit_that_cannot_be_gets_one_line(limit, message):
    with pytest.raises(OperandError, match=message):
        sweep(compiled("digits-resnet"), None, {"array.rows": [4]}, DATA, limits=[limit])


def test_a_run_draws_its_roofline_time_and_energy(two_convolutions, tmp_path):
    sim = two_convolutions.on(DESIGN["overrides"] | {"memory.sram_kib": 20})
    document = sim.report().to_dict() | {"costs": costs(sim, DESIGN["energy"]).to_dict()}
    files = write_report(tmp_path / "r.svg", "run", json.loads(json.dumps(document)))
    assert [file.stem for file in files] == ["r", "r-roofline", "r-time", "r-energy", "r-traffic"]
