"""A layer on the array: a product, its bias and its output stage."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.mapped import release
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise, stream_key
from hwsim.datapaths import Datapath, datapath_of
from hwsim.datapaths.gather import Window
from hwsim.datapaths.jobs import as_terms
from hwsim.datapaths.layout import Requantization
from hwsim.datapaths.plan import NO_SHORT_CUTS, NOTHING, Latest, Plan, ShortCuts
from hwsim.datapaths.result import Result
from hwsim.datapaths.timing import Gemm
from hwsim.engine.output import OutputStage
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import QTensor
from hwsim.graph.step import Step
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition

_ONE = np.ones(())


@dataclass(frozen=True, eq=False)
class Layer:
    kind: str
    """`conv` or `linear` with fixed weights; `matmul` for a product of two activations."""
    gemm: Gemm
    """The product's size for one sample of the example's size."""
    grid: QuantParams | None
    """None where the accumulators are turned into floats: after dynamic scales, or at an imported model's end."""
    bias: Array | None
    """int64 in the bias register's units; float64 in a real accumulator's; or float32, and added to the floats."""
    zero_points: tuple[int | None, int | None]
    """The zero points of the left operand and of a right activation. None where they change from call to call."""
    window: Window | None = None
    groups: int = 1
    probe: QTensor | None = None
    right_probe: QTensor | None = None
    """On an analog array: some of its calibration operands, from which calibrated ADCs take their ranges."""
    is_sample_major: bool = False
    """Whether its input is known to hold one sample after the other, so that a batch can key their read noise."""
    offsets: Array | None = None
    """In place of `bias`, where a float32 output stage adds it: float64, in the units of the readout."""
    bias_error: float = 0.0
    """How far rounding an imported model's float bias moves the outputs, in codes, on average."""
    weights_of: str = ""
    """The earlier layer whose stored weights, and analog cells, this one uses. Empty if it has its own."""
    runs: float = 1
    """How often `gemm` runs for one sample of the example: once a step in a loop, and on average in an expert."""

    @property
    def array_bias(self) -> Array:
        return self.bias if self.bias is not None and self.bias.dtype != np.float32 else NOTHING

    @property
    def float_bias(self) -> Array | None:
        return self.bias if self.bias is not None and self.bias.dtype == np.float32 else None

    def output_stage(self, spec: Spec, scales: tuple[Array, Array]) -> OutputStage:
        stage = OutputStage.of_layer(spec, scales, self.grid, self.float_bias if self.offsets is None else self.offsets)
        stage.channel_axis = -1 if self.window is None else -3
        return stage


def _loaded(step: Step, b: QTensor, layer: Layer) -> Plan | Datapath:
    """The plan of fixed weights, which all the layers that run them on the same hardware share; or else a datapath."""
    isa, name, is_fixed = step.backend.isa, layer.weights_of or step.name, layer.kind != "matmul"
    if (shared := (name, step.spec, layer.window)) not in step.packed:
        typical = b if layer.right_probe is None else layer.right_probe
        datapath = datapath_of(step.spec).calibrated(isa, layer.probe, typical, layer.window, layer.groups, is_fixed)
        step.packed[shared] = datapath.plan(b, isa, name, layer.window, layer.groups) if is_fixed else datapath
    found: Plan | Datapath = step.packed[shared]
    return found


def rounding_noise(spec: Spec, name: str, sample: int) -> Noise:
    """Key the draws of a layer's requantizer. A layer that rounds at random runs one sample at a time."""
    return Noise(stream_key(spec.seed, name, sample), 0)


class _PreparedLayer:
    """What a layer works out once: its plan, and under static scales its output stage."""

    def __init__(self, step: Step, b: QTensor, layer: Layer) -> None:
        self._layer, self._bias, self._loaded = layer, layer.array_bias, _loaded(step, b, layer)
        self._has_draws = layer.grid is not None and step.spec.requantize.rounding is Rounding.STOCHASTIC
        self._wants_floats = layer.grid is None and layer.output_stage(step.spec, (_ONE, _ONE)).only_scales_to_floats
        self._stage: Latest[OutputStage] = Latest()
        self._requantization: Latest[Requantization | None] = Latest()

    def run(self, step: Step, a: QTensor, b: QTensor) -> QTensor | Array:
        plan, isa = self._loaded, step.backend.isa
        datapath = plan.datapath if isinstance(plan, Plan) else plan
        source = step.turn_name, step.first_sample, isa is not None
        if not isinstance(plan, Plan):
            plan = plan.plan(datapath.read(b, "weights", *source), isa, self._layer.weights_of or step.name)
        a = datapath.read(a, "inputs", *source)
        step.plan, step.inputs = plan, a
        noise = plan.datapath.layer_noise(step.turn_name, step.first_sample, step.size)
        step.result = plan(a, NOTHING, self._bias, noise, self._short_cuts(step, plan, a, b))
        return self.outputs(step, step.result)

    def outputs(self, step: Step, result: Result) -> QTensor | Array:
        grid, isa = self._layer.grid, step.backend.isa
        if result.sums.clipped is not None:
            step.clipped = result.sums.clipped
            return result.held if grid is None else grid.tensor(result.held)
        if grid is None or self._has_draws:
            stage = self._output_stage(step, result)
        else:
            key = [(x.shape, x.tobytes()) for x in (*result.scales, result.output_bias)]
            stage = self._stage.get(key, self._output_stage, step, result)
        out, step.readout_overflows, step.clipped = stage.run(result.for_output_stage, isa)
        return out if grid is None else grid.tensor(out)

    def _short_cuts(self, step: Step, plan: Plan, a: QTensor, b: QTensor) -> ShortCuts:
        if step.known_bits is None:
            return NO_SHORT_CUTS
        if self._layer.grid is None:
            return ShortCuts(step.known_bits, None, self._wants_floats)
        key = a.scale.tobytes(), b.shape, b.scale.tobytes()
        return ShortCuts(step.known_bits, self._requantization.get(key, self._for_tiles, step.spec, plan, a))

    def _for_tiles(self, spec: Spec, plan: Plan, a: QTensor) -> Requantization | None:
        """The output stage, if it is simple enough for a kernel to run."""
        if spec.bias.position is BiasPosition.OUTPUT:
            return None
        call = plan.call(a)
        stage, (groups, _, cols) = self._layer.output_stage(spec, plan.scales(call)), call.gather.sizes
        stage.check_scales()
        if (exact := stage.as_one_product()) is None or (cols == 1 and not plan.window):
            return None
        scales = call.gather.terms(exact[0])
        if plan.window:  # Depthwise groups lie side by side as columns, so each needs its own.
            scales = np.broadcast_to(scales, (groups, 1, cols))
        elif scales.shape[:2] != (1, 1):
            return None
        return Requantization(
            as_terms(scales, call.gather.sizes, scales.dtype), exact[1], bool((np.abs(scales) >= 1).any())
        )

    def _output_stage(self, step: Step, result: Result) -> OutputStage:
        stage = self._layer.output_stage(step.spec, result.scales)
        stage.bias = result.output_bias
        if self._has_draws:
            stage.draws = rounding_noise(step.spec, step.turn_name, step.first_sample).of_shape(result.shape)
        if self._layer.grid is not None:
            stage.check_scales()
        return stage


def run_layer(step: Step, a: QTensor, b: QTensor, layer: Layer) -> QTensor | Array:
    out = step.kept(layer, _PreparedLayer, step, b, layer).run(step, a, b)
    release(b.stored)
    return out


def outputs_of(step: Step, b: QTensor, layer: Layer, result: Result) -> QTensor | Array:
    """What a layer makes of these accumulators."""
    return step.kept(layer, _PreparedLayer, step, b, layer).outputs(step, result)


def layer_proven_bits(spec: Spec, b: object, layer: Layer, depth: int) -> int | None:
    """A width that no input can overflow. `b` is the weights, unless the layer multiplies two activations."""
    weights = b if isinstance(b, QTensor) else None
    bits = datapath_of(spec).layer_proven_bits(weights, layer.window, depth, layer.zero_points, layer.array_bias)
    if weights is not None:
        release(weights.stored)
    return bits
