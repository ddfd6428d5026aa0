"""Directed vectors for the operators of TFLite's that a spec selects."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.backend import backend_named
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.tflite import settings
from hwsim.formats import IntegerFormat
from hwsim.reference.tflite import Settings
from hwsim.spec import Spec
from hwsim.spec.sections import Approximation, Average, Multiply, Rescale, Sum
from hwsim.verify.vectors.operations import Operation

_ROW, _LONG_ROW = 32, 1024
_COUNTS = (1, 2, 3, 4, 6, 9, 49, 64, 125, 196)
_SUMS = QuantParams.whole(IntegerFormat(32), 1)


def tflite_cases(spec: Spec, rows: Callable[[QuantParams, int], Array]) -> Iterator[Operation]:
    """Scales are in simple ratios, so that both roundings meet ties. `rows` gives rows of a length for softmax."""
    fmt, unit = spec.outputs.number_format, spec.elementwise
    if not isinstance(fmt, IntegerFormat) or fmt.bits > settings.WIDE_BITS:
        fmt = IntegerFormat(settings.WIDE_BITS)
    middle, step = (fmt.low + fmt.high + 1) // 2, 2.0 ** (4 - fmt.bits) / fmt.step
    moved = 0 if spec.outputs.symmetric else (fmt.high - fmt.low) // 10
    a, b, out = (QuantParams.whole(fmt, step * k, middle + moved * z) for k, z in ((1, -1), (1.5, 1), (4, -2)))
    codes = np.arange(fmt.low, fmt.high + 1)
    few = codes if len(codes) <= 256 else np.unique([codes[:64], codes[-64:], middle + np.arange(-32, 32)])
    every, pairs = (codes.reshape(-1, np.gcd(len(codes), _ROW)),), tuple(np.meshgrid(few, few))

    def binary(name: str, program: Callable[..., Settings]) -> Operation:
        return Operation(name, program(a, b, out), (a, b), out, pairs, purpose="pairs of codes")

    def unary(name: str, program: Settings, target: QuantParams) -> Operation:
        return Operation(name, program, (a,), target, every, purpose="every input code")

    if unit.add is Sum.TFLITE:
        yield binary("add", settings.add)
        yield binary("sub", partial(settings.add, sign=-1))
    if unit.multiply is Multiply.TFLITE:
        yield binary("multiply", settings.multiply)
    if unit.rescale is Rescale.TFLITE:
        yield unary("rescale", settings.rescale(a, out), out)
    counts = np.array(_COUNTS)[:, None]
    sums = np.clip((few * counts + np.arange(len(few)) % counts), fmt.low * counts, fmt.high * counts)
    totals = sums - a.zero_point * counts, np.broadcast_to(counts, sums.shape)
    sources = replace(_SUMS, scale=a.unit), _SUMS
    if Average.TFLITE_MEAN in (unit.average, unit.window_average):
        yield Operation("mean", settings.mean(a, b), sources, b, totals, purpose="sums with each remainder")
    if Average.TFLITE_POOL in (unit.average, unit.window_average):
        yield Operation("average_pool", settings.pool(a, a), sources, a, totals, purpose="sums with each remainder")
    if spec.nonlinear.method is not Approximation.TFLITE:
        return
    yield binary("prelu", settings.prelu)
    yield binary("squared_difference", settings.squared_difference)
    for name in ("sigmoid", "tanh", "hardswish", "leaky_relu", "rsqrt"):
        if settings.has_kernel(name, a):
            target = settings.fixed_target(name, a) if name in ("sigmoid", "tanh") else b
            yield unary(name, settings.function(name, 0.25, a, target, backend_named("vector").function), target)
    target = settings.fixed_target("softmax", a)
    for name, length in (("softmax", _ROW), ("softmax_long", _LONG_ROW)):
        yield Operation(
            name, settings.softmax(a, target), (a,), target, (rows(a, length),), purpose="flat and peaked rows"
        )
