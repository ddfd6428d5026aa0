"""TFLite's operators as steps of a program. Its sums, products and rescaling are methods of the elementwise unit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.backend import ReferenceBackend
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.tflite import resize as resizing
from hwsim.engine.tflite import settings
from hwsim.formats import IntegerFormat, QTensor
from hwsim.graph.elementwise import on_operator, params_of, tflite_method, weighted_sum
from hwsim.graph.program import Node, Place
from hwsim.graph.step import Step
from hwsim.spec import Spec
from hwsim.spec.sections import Average, Multiply, Rescale

AVERAGES = (Average.TFLITE_MEAN, Average.TFLITE_POOL)
_COUNTS = QuantParams.whole(IntegerFormat(32), 1)


def average(step: Step, method: Average, x: QTensor, sums: Array, counts: Array | int, grid: QuantParams) -> QTensor:
    """Divide sums of x's codes, less their zero point, by the numbers of their terms."""
    source, program = params_of(x), settings.mean if method is Average.TFLITE_MEAN else settings.pool
    totals = QuantParams.whole(_COUNTS.format, source.unit)
    operands = [totals.tensor(np.asarray(sums)), _COUNTS.tensor(np.maximum(np.asarray(counts, np.int64), 1))]
    return on_operator(step, lambda *_: program(source, grid), operands, grid)


def function(step: Step, x: QTensor, name: str, slope: float, grid: QuantParams) -> QTensor:
    floats = step.backend.function
    return on_operator(step, lambda source, _: settings.function(name, slope, source, grid, floats), [x], grid)


def rescale(step: Step, x: QTensor, grid: QuantParams) -> QTensor:
    """Change the scale of a part of a uint8 concatenation, which TFLite does in a way of its own."""
    if step.spec.elementwise.rescale is Rescale.TFLITE:
        return function(step, x, "concatenate", 0.0, grid)
    return weighted_sum(step, [x], [1.0], 0.0, grid)


def table(step: Step, x: QTensor, exact: Array, grid: QuantParams) -> QTensor:
    """Any function of one tensor. `exact` has its results for `settings.table_inputs`."""
    return on_operator(step, lambda source, _: settings.table(source, grid, exact), [x], grid)


def binary(step: Step, x: QTensor, y: QTensor, name: str, grid: QuantParams) -> QTensor:
    return on_operator(step, settings.prelu if name == "prelu" else settings.squared_difference, [x, y], grid)


def softmax(step: Step, x: QTensor, axis: int, grid: QuantParams) -> QTensor:
    rows = on_operator(step, settings.softmax, [x.rearranged(lambda codes: np.moveaxis(codes, axis, -1))], grid)
    return grid.tensor(np.moveaxis(rows.stored, -1, axis))


def resize(step: Step, x: QTensor, size: Sequence[int], align_corners: bool, half_pixel_centers: bool) -> QTensor:
    """Interpolate codes bilinearly over the last two axes."""
    run = resizing.by_reference if isinstance(step.backend, ReferenceBackend) else resizing.resized
    signed = params_of(x).format.signed
    return x.rearranged(lambda codes: run(codes, size, align_corners, half_pixel_centers, signed))


def runs_tflite_operator(node: Node, spec: Spec) -> bool:
    """Whether a node is a programmed `Operator` under its spec."""
    unit = spec.elementwise
    match node.op if node.place is Place.INTEGER else "":
        case "weighted_sum":
            return tflite_method(unit, *node.args[1:3])
        case "multiply":
            return unit.multiply is Multiply.TFLITE
        case "tflite_rescale":
            return unit.rescale is Rescale.TFLITE
        case "average_pool":
            return unit.window_average in AVERAGES
        case "adaptive_average_pool" | "reduce_sum":
            return unit.average in AVERAGES
    return node.op in OPS and node.op != "tflite_resize"


OPS: dict[str, Callable[..., Any]] = {
    f"tflite_{operation.__name__}": operation for operation in (function, rescale, table, binary, softmax, resize)
}
