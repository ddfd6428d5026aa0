"""A layer on the array: a product, its bias and its output stage."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise, stream_key
from hwsim.datapaths import Datapath, datapath_of
from hwsim.datapaths.gather import Window
from hwsim.datapaths.plan import NOTHING, Plan
from hwsim.datapaths.result import Overflows
from hwsim.datapaths.timing import Gemm
from hwsim.engine.output import OutputStage
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import QTensor
from hwsim.graph.step import Step
from hwsim.spec import Spec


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


def _plan(step: Step, b: QTensor, layer: Layer) -> Plan:
    """Fixed weights are loaded once, for all the layers that run them on the same hardware."""
    kept, isa, name = step.packed, step.backend.isa, layer.weights_of or step.name
    if (found := kept.get(step.name)) is None:
        is_fixed, shared = layer.kind != "matmul", (name, step.spec, layer.window)
        if (found := kept.get(shared)) is None:
            typical = b if layer.right_probe is None else layer.right_probe
            found = datapath_of(step.spec).calibrated(isa, layer.probe, typical, layer.window, layer.groups, is_fixed)
            found = found.plan(b, isa, name, layer.window, layer.groups) if is_fixed else found
        kept[step.name] = kept[shared] = found
    plan: Plan = found.plan(b, isa, name) if isinstance(found, Datapath) else found
    return plan


def rounding_noise(spec: Spec, name: str, sample: int) -> Noise:
    """Key the draws of a layer's requantizer. A layer that rounds at random runs one sample at a time."""
    return Noise(stream_key(spec.seed, name, sample), 0)


def run_layer(step: Step, a: QTensor, b: QTensor, layer: Layer) -> QTensor | Array:
    spec, plan = step.spec, _plan(step, b, layer)
    noise = plan.datapath.layer_noise(step.name, step.first_sample, step.size)
    step.result = result = plan(a, bias=layer.array_bias, noise=noise, known_bits=step.known_bits)
    stage = layer.output_stage(spec, result.scales)
    stage.bias = result.output_bias
    if layer.grid is not None:
        stage.check_scales()
        if spec.requantize.rounding is Rounding.STOCHASTIC:
            stage.draws = rounding_noise(spec, step.name, step.first_sample).of_shape(result.shape)
    out, readout_overflows, step.clipped = stage.run(result.for_output_stage, step.backend.isa)
    step.overflows = Overflows(result.sums.overflows | {"readout": readout_overflows})
    return out if layer.grid is None else layer.grid.tensor(out)


def layer_proven_bits(spec: Spec, b: object, layer: Layer, depth: int) -> int | None:
    """A width that no input can overflow. `b` is the weights, unless the layer multiplies two activations."""
    weights = b if isinstance(b, QTensor) else None
    return datapath_of(spec).layer_proven_bits(weights, layer.window, depth, layer.zero_points, layer.array_bias)
