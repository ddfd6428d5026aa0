"""Every key that the user sets acts, or is refused."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hwsim
from hwsim.errors import OperandError, SpecError
from hwsim.explore.grid import Grid
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.simulation import Simulation
from hwsim.graph.checks import check_keys_act, check_sweep
from hwsim.spec import analog, load_spec, preset_names, preset_text
from hwsim.spec.conditions import CONDITIONS
from hwsim.spec.keys import datapath_keys
from hwsim.spec.pe_keys import RECIPE_KEYS
from tests.datapaths.test_float_corners import CORNERS
from tests.frontend.test_language import IDS, capture_of

pytestmark = pytest.mark.filterwarnings("ignore::hwsim.HwsimWarning")


class EveryStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.side = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.Conv2d(4, 4, 1)
        self.fc, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        y = self.conv(x)
        y = F.avg_pool2d(torch.cat([y + self.side(x), y], 1), 2).mean((2, 3))
        return self.head(F.gelu(self.fc(y))) + F.layer_norm(y, (8,)).softmax(-1)


@cache
def captured(name):
    torch.manual_seed(0)
    if name == "language":
        return capture_of("gpt2"), IDS[:2, :6]
    if name == "mlp":
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4)), torch.randn(4, 8)
    else:
        model, x = EveryStep(), torch.randn(8, 4, 4, 4) * torch.logspace(-4, 0.5, 4)
        model.conv.weight.data *= torch.logspace(-4, 1, 3)
    return Capture(model.eval(), [x], None), x


def compiled(spec, model="mlp"):
    return simulation(captured(model)[0], hwsim.Accelerator(spec))


@cache
def outcome(spec, model):
    sim = Simulation(program_of(spec, model), "vector")
    y = sim(captured(model)[1])
    report = sim.report().to_dict()
    return np.asarray(getattr(y, "logits", y)).tobytes(), repr(report["layers"])


def mixes_bits(acc, a, b):
    return (acc ^ a ^ b) & 0x3FFF


FLOATS = {"inputs.format": "fp8_e4m3", "weights.format": "fp8_e4m3", "accumulator.format": "fp32"}
ROUNDED = {"product.format": "fp8_e4m3", "tree.format": "fp8_e4m3", "tree.size": 4}
NARROW = {"product.drop_bits": 2, "product.bits": 12, "partial.bits": 10, "partial.fraction_bits": -4}
DRAWN = {"partial.format": "fp8_e4m3", "accumulator.format": "fp8_e4m3"}
# Wide enough to show the last bit of a float32 step.
WIDE = {"inputs.format": "uint22", "outputs.format": "uint22", "accumulator.bits": 48}
LAST_BITS = {"add": "multiplier", "average": "multiplier", "window_average": "multiplier", "rescale": "multiplier"}
SMALL = {"array.rows": 8, "array.cols": 4}
ANALOG = SMALL | {"array.compute": "analog", "adc.bits": 12}
LEVELS = np.linspace(-60_000, 60_000, 15)
TABLE = {"model": "table", "drift": 1, "time": 5, "table_levels": [0, 25], "table_times": [1, 10]}
TABLE |= {"table_shifts": [[0, -1], [0, -3]], "table_spreads": [[0, 1], [1, 1]]}
# Each is a preset, changes to it that count as the base's own, and a model.
CHIPS = [
    ("int8", {}, "steps"),
    ("int8", NARROW | {"accumulator.bits": 9, "accumulator.fraction_bits": -5}, "steps"),
    ("int8", {x: {"calibration": "percentile", "percentile": 90} for x in ("inputs", "weights", "outputs")}, "steps"),
    ("int8", {"requantize": {"readout_shift": 4, "max_shift": 8, "rounding": "stochastic"}}, "steps"),
    ("int8", {"inputs.dynamic": True, "zero_points": "subtract"}, "steps"),
    ("fbgemm", WIDE | {"bias.method": "integer", "elementwise": LAST_BITS}, "steps"),
    ("int8-only", {}, "steps"),
    ("fp16", {}, "steps"),
    ("fp16", ROUNDED | {"inputs.format": "fp8_e4m3"}, "steps"),
    ("fp16", ROUNDED, "steps"),
    ("fp16", DRAWN | {"partial.rounding": "stochastic", "accumulator.rounding": "stochastic"}, "steps"),
    ("h100-fp8", {}, "steps"),
    ("mxfp8", {}, "steps"),
    ("int8", {"pe.model": mixes_bits, "accumulator.fraction_bits": -1}, "mlp"),
    ("fp16", {"pe.model": mixes_bits, "product.format": None}, "mlp"),
    ("int8", ANALOG, "mlp"),
    ("pcm", SMALL | {"cells.time": 100, "reads.noise": 50, "inputs.format": "int8", "macro.dac_bits": 4}, "mlp"),
    ("int8", ANALOG | {"cells.mismatch": 0.1, "adc.low": -60_000, "adc.high": 60_000}, "mlp"),
    ("int8", ANALOG | {"cells": TABLE}, "mlp"),
    ("int8", ANALOG | {"adc.thresholds": LEVELS}, "mlp"),
    ("int8", ANALOG | {"adc.bits": "ideal"}, "mlp"),
    ("int8", ANALOG | {"adc": {"levels": 2, "table": np.eye(2), "table_sums": [-9, 9]}}, "mlp"),
    ("pcm", SMALL | {"macro.effects": False}, "mlp"),
    ("int8-llm", {"cache.format": "int4"}, "language"),
    ("nvdla", {"array.timing": "overlapped", "requantize": {"readout_shift": 6, "multiplier_bits": 4}}, "steps"),
]
# For each key, values to try in turn. Those that a chip has already, or that contradict it, are passed over.
VALUES = {
    "rows cols": [2],
    "dataflow": ["os"],
    "timing": ["broadcast"],
    "burst": [100],
    "readout_guard_bits": [0],
    "compute": ["analog"],
    "format": ["fp8_e5m2", "int3"],
    "symmetric power_of_two dynamic flush_subnormals normalize flush_small_scales double_rounding": [True, False],
    "shared_shift interpolate static_values effects compensate_drift": [True, False],
    "calibration": ["percentile", "mse"],
    "percentile": [60],
    "headroom": [3],
    "granularity": ["tensor", "token", 2],
    "zero_points": ["subtract", "fold"],
    "multiplier": ["mitchell"],
    "drop_bits size terms channel_block alignment_bits result_bits readout_shift multiplier_bits": [2, 3],
    "random_bits count active_rows cell_bits dac_bits seed read_seed": [2, 1],
    "bits operand_bits readout_bits shift max_shift entries value_bits levels": [6],
    "rounding readout_rounding result_rounding": ["ceil"],
    "overflow": ["wrap", "saturate"],
    "fraction_bits": [-7],
    "addend": ["late"],
    "position": ["last", "output"],
    "method": ["float32", "multiplier", "ivit"],
    "order": ["chw"],
    "division": ["reciprocal"],
    "add": ["dequantized"],
    "reduced_bits": [3],
    "rescale": ["quantizer"],
    "average window_average": ["quotients"],
    "quantize": ["divide"],
    "reciprocal_bits": [24],
    "pattern": ["1:2"],
    "skip": ["both"],
    "mapping": ["offset"],
    "signed_inputs": ["twos_complement"],
    "model": ["rram", None],
    "products_per_cycle": [0.5],
    "g_min g_max time wire_resistance": [10],
    "programming_error mismatch stuck_low stuck_high drift flicker_noise gain gain_spread cell_noise": [0.3],
    "offset bow bend offset_spread inl_spread noise adc_noise high": [5000],
    "low": [-5000],
    "faults conductances": [np.ones((8, 8))],
    "table_levels": [[0, 9]],
    "table_times": [[4, 6]],
    "table_shifts table_spreads": [[[5, 5], [5, 5]]],
    "range": ["calibrated"],
    "thresholds": [LEVELS / 2],
    "values": [np.arange(16)],
    "table": [np.eye(2)[::-1]],
    "table_sums": [[9000, 9900]],
    "measured": [[0, 1]],
}


@cache
def bases():
    quick = {f"{tensors}.calibration": "minmax" for tensors in ("inputs", "weights", "outputs")}  # mse searches.
    return [(load_spec(preset).updated(quick).updated(changes), model) for preset, changes, model in CHIPS]


@cache
def program_of(spec, model):
    return compiled(spec, model).program


def refusal(base, changes, model):
    try:
        spec = load_spec(base, changes)
        if model:
            check_keys_act(replace(program_of(spec, model), spec=spec))
    except SpecError as error:
        return str(error)
    return None


def trials(key):
    """Each base, the spec with this key changed, and the model."""
    [values] = [values for names, values in VALUES.items() if key.rpartition(".")[2] in names.split()]
    # Analog keys do nothing on every digital chip for one reason, so one of those is enough.
    is_analog = key.partition(".")[0] in analog.SECTIONS
    for base, model in [x for x in bases() if not is_analog or x[0].is_analog or x is bases()[0]]:
        for value in values if model != "language" or key.startswith("cache.") else ():
            with suppress(hwsim.HwsimError):
                if (changed := base.updated({key: value})).flat()[key] != base.flat()[key]:
                    yield base, value, changed, model


def test_every_key_has_its_condition():
    assert CONDITIONS.keys() == set(datapath_keys())


def test_two_keys_act_but_not_on_a_networks_numbers():
    codes = [
        hwsim.accelerator("fp16", {"accumulator.nan": x}).matmul([np.nan], [1]).codes for x in ("quiet", "all_ones")
    ]
    assert codes == [0x7E00, 0x7FFF]
    assert "until accumulator.format" in refusal("int8", {"accumulator.nan": "all_ones"}, None)
    assert "computes in float" in refusal("int8", {"nonlinear.allow_float": False}, None)


# test_pe_keys.py has those of a PE in Verilog, and test_float_corners.py those that a network seldom shows.
ELSEWHERE = ("accumulator.nan", "nonlinear.allow_float", "pe.latency", *RECIPE_KEYS, *CORNERS)
# Faults, memories and TFLite's multiply have tests of their own too.
ELSEWHERE += ("partial.follows_accumulator", "faults", "elementwise.multiply")
ELSEWHERE += tuple(key for key in datapath_keys() if key.startswith(("protection.", "memory.")))
ELSEWHERE += ("array.clock_mhz", "array.batch", "array.vector_lanes")


@pytest.mark.parametrize("key", [key for key in datapath_keys() if key not in ELSEWHERE])
def test_a_key_acts_somewhere_and_changes_nothing_where_it_is_refused(key):
    has_acted, reasons = False, set()
    for base, value, changed, model in trials(key):
        with suppress(OperandError):
            # Once the key has acted, only the refusals that need no compiling are left to check.
            reason = refusal(base, {key: value}, None if has_acted else model)
            if reason is None and not has_acted:
                has_acted = outcome(changed, model) != outcome(base, model)
            elif reason is not None and reason not in reasons:
                reasons.add(reason)
                assert outcome(changed, model) == outcome(base, model), reason
        if has_acted and len(reasons) >= len(CONDITIONS[key].needs):
            break
    assert has_acted


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("int8", {"inputs.percentile": 60}, "until inputs.calibration is percentile"),
        ("int8", {"requantize.method": "float32", "requantize.max_shift": 2}, "until requantize.method is multiplier"),
        ("mxfp8", {"weights.granularity": "tensor"}, "block format"),
        ("int8", {"array.compute": "analog", "cells.model": "pcm"}, "until cells.programming_error or cells.drift"),
        ("int8", {"inputs.dynamic": True, "outputs.format": "int3"}, "outputs.format does nothing: .* static scale"),
        ("int8-llm", {"requantize.rounding": "ceil"}, "static scales"),
        ("fp16", {"requantize.rounding": "ceil"}, "requantize integer sums"),
        ("pcm", {"tree.size": 4}, "until array.compute is digital"),
        ("int8", {"cache.format": "int4"}, "KV cache, and this network has none"),
        ("int8", {"convolution.order": "chw"}, "convolutions, and this network has none"),
        ("int8", {"layers.kind:conv.weights.format": "int2"}, "no layer matches 'kind:conv'"),
        ("int8", {"layers.0.outputs.format": "int4"}, "straight back into the array, and that pattern matches none"),
        ("int8", {"layers.0.inputs.percentile": 60}, "layers.0.inputs.percentile does nothing until"),
        (
            "int8",
            {"layers.0.weights.format": "int2", "layers.*.weights.format": "int4"},
            r"0 has int4 by the rule '\*'",
        ),
        ("int8", {"accumulator.bits": 16, "layers.*.accumulator.format": "fp32"}, "replace it in every layer"),
        ("tflite", {"requantize.rounding": "floor"}, "set layers.kind:linear.requantize.rounding"),
        ("tflite", {"requantize.rounding": "nearest_away"}, "0 has nearest_up"),
    ],
)
def test_what_cannot_act_is_refused_with_its_reason(preset, changes, message):
    with pytest.raises(SpecError, match=message):
        compiled(load_spec(preset, changes))


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("x86", {"accumulator.bits": 24}),  # Its own rule for convolutions matches nothing.
        ("tflite", {"requantize.method": "float32"}),
        ("tflite", {"requantize.method": "float32", "requantize.flush_small_scales": False}),
        ("pcm", {"cells.model": "rram"}),
        ("pcm", {"array.compute": "digital"}),
        ("pcm", {"tree.size": 4, "layers.2.array.compute": "digital"}),
        ("int8", {"inputs.percentile": 60, "layers.2.inputs.calibration": "percentile"}),
        ("int8", {"layers.*.inputs.percentile": 60, "layers.2.inputs.calibration": "percentile"}),
        ("int8", {"layers.*.weights.format": "int2", "layers.0.weights.format": "int8"}),
        ("int8", {"product.drop_bits": 0, "product.rounding": "ceil"}),
        ("int8", {"seed": 0, "partial.terms": None}),
    ],
)
def test_what_may_act_or_came_with_the_preset_is_taken(preset, changes):
    spec = load_spec(preset, changes)
    assert outcome(spec, "mlp") == outcome(load_spec(preset).updated(changes), "mlp")
    assert compiled(spec).program.spec == spec


def test_a_float32_stage_sets_the_multiplier_of_tflite_aside():
    plain = {"requantize.method": "float32", "requantize.double_rounding": False}
    assert load_spec("tflite", {"requantize.method": "float32"}) == load_spec("tflite", plain)


def test_a_compiled_network_checks_its_overrides():
    sim = compiled(load_spec("int8"))
    with pytest.raises(SpecError, match="seed does nothing"):
        sim.on({"seed": 1})
    with pytest.raises(SpecError, match="this network has none"):
        sim.on({"elementwise.add": "fused"})


def test_a_file_describes_a_chip_for_many_networks(tmp_path):
    def file(text):
        (tmp_path / "chip.yaml").write_text(text)
        return tmp_path / "chip.yaml"

    assert compiled(load_spec(file("convolution.order: chw\ncache.format: int4"))).program.layers
    assert compiled(load_spec(file(preset_text("x86")))).program.layers
    in_use = file("inputs: {calibration: percentile, percentile: 99}\nlayers: {'0': {weights.format: int4}}")
    assert compiled(load_spec(in_use, {"inputs.calibration": "mse", "layers.*.weights.format": "int6"})).program.layers
    with pytest.raises(SpecError, match=r"chip.yaml: inputs.percentile does nothing"):
        load_spec(file("inputs.percentile: 99"))
    with pytest.raises(SpecError, match=r"outputs.format does nothing"):
        compiled(load_spec(file("base: int8-llm\noutputs.format: int4")))
    with pytest.raises(SpecError, match="no layer matches 'kind:conv'"):
        compiled(load_spec(file("layers: {'kind:conv': {weights.format: int4}}"), {"array.rows": 8}))


def test_what_was_saved_opens_with_its_idle_keys(tmp_path):
    idle = {"inputs.percentile": 60, "seed": 3, "outputs.format": "int4", "layers.kind:conv.weights.format": "int2"}
    spec = load_spec("int8-llm").updated(idle)
    hwsim.Accelerator(spec).save(tmp_path / "chip.yaml")
    compiled(load_spec(tmp_path / "chip.yaml", {"array.rows": 8})).save(tmp_path / "net.hwsim")
    assert hwsim.load(tmp_path / "net.hwsim").on({"array.rows": 16}).program.spec == spec


@pytest.mark.parametrize("name", preset_names())
def test_a_renamed_copy_of_a_preset_is_taken(name, tmp_path):
    (tmp_path / "chip.yaml").write_text(preset_text(name).replace(f"name: {name}", "name: mine"))
    assert load_spec(tmp_path / "chip.yaml").flat() == load_spec(name).flat() | {"name": "mine"}


def swept(varied, overrides):
    base, points = load_spec("int8"), [overrides | point for point in Grid(varied).points()]
    programs = []

    def compile_point(spec):
        programs.append(program_of(spec, "mlp"))
        return programs[-1]

    check_sweep([(base, point, base.updated(point)) for point in points], compile_point)
    return len(programs)


def test_a_sweep_needs_each_key_to_act_at_some_point():
    assert swept({"accumulator.bits": "12..32"}, {"accumulator.overflow": "saturate"}) == 1
    assert swept({"inputs.calibration": "minmax,percentile"}, {"inputs.percentile": 99}) == 2
    assert swept({"inputs.dynamic": [True, False], "requantize.multiplier_bits": "8,16"}, {}) == 3
    with pytest.raises(SpecError, match="override it everywhere"):
        swept({"weights.format": "int4,int6,int8"}, {"layers.*.weights.format": "int4"})
    with pytest.raises(SpecError, match="seed does nothing"):
        swept({"seed": "0..3"}, {})
