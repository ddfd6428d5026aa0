"""Directed vectors: what a network seldom does, and hardware most often gets wrong."""

import math
from collections.abc import Iterator

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.engine.accelerator import Accelerator
from hwsim.engine.backend import backend_named
from hwsim.engine.nonlinear import settings
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import IntegerFormat
from hwsim.formats.spans import element_of
from hwsim.graph.trace import ProductScale
from hwsim.spec import Spec
from hwsim.spec.sections import Multiply
from hwsim.verify.vectors.characterization import characterization
from hwsim.verify.vectors.float_cases import FloatCases
from hwsim.verify.vectors.integer_cases import IntegerCases
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.recipes import Dice
from hwsim.verify.vectors.tflite_cases import tflite_cases
from hwsim.verify.vectors.workload import Workload

_ROW, _LONG_ROW = 32, 1024
_INPUT_REACH, _OUTPUT_REACH = 8.0, 4.0
_PRODUCT_BITS = 31
# A finer output would need a multiplier that the coarsest units do not have.
_MOST_RESOLVED_BITS = 20
_EPSILON = 1e-5


def directed(chip: Accelerator | Spec, seed: int = 0) -> list[Workload]:
    """Return solved vectors for ties, extremes and overflow at each stage. They depend on the spec and seed alone.

    For an analog array, they are patterns that reach every ideal sum on every column.
    """
    spec = chip.spec if isinstance(chip, Accelerator) else chip
    if isinstance(datapath := datapath_of(spec), AnalogDatapath):
        return [case.solved() for case in characterization(spec, seed)]
    recipes = (IntegerCases if isinstance(datapath, IntegerDatapath) else FloatCases)(spec, seed)
    return [case.solved() for case in recipes.cases() if case is not None]


def directed_operations(chip: Accelerator | Spec, seed: int = 0) -> list[Operation]:
    """Return vectors for each operation and each format of its result, and for the chosen operators of TFLite's."""
    spec = chip.spec if isinstance(chip, Accelerator) else chip
    wide, narrow = (element_of(port.number_format) for port in (spec.outputs, spec.inputs))
    wide = wide if isinstance(wide, IntegerFormat) else IntegerFormat(settings.INPUT_BITS)
    own, found = _OperationCases(spec, seed, wide, wide, is_narrow=False), list[Operation]()
    if spec.nonlinear.works_on_codes:
        found += own.cases()
        if isinstance(narrow, IntegerFormat):
            found += _OperationCases(spec, seed, wide, narrow, is_narrow=True).cases()
    return [*found, *tflite_cases(spec, own.rows)]


class _OperationCases:
    """Scales are powers of two, so that ties are exact. Results for the array have zero points off the middle."""

    def __init__(self, spec: Spec, seed: int, source: IntegerFormat, target: IntegerFormat, is_narrow: bool) -> None:
        self.spec, self.source_format, self.target_format, self.is_narrow = spec, source, target, is_narrow
        self.dice, self.function = Dice("operations", seed, int(is_narrow)), backend_named("vector").function

    def cases(self) -> Iterator[Operation]:
        yield from self._activations()
        yield from self._softmaxes()
        yield from self._norms()
        if self.spec.elementwise.multiply is Multiply.MULTIPLIER:
            yield self._product()

    def _grid(self, fmt: IntegerFormat, reach: float, bits: int) -> QuantParams:
        zero_point = (fmt.low + fmt.high + 1) // 2 - self.is_narrow * ((fmt.high - fmt.low) // 10)
        return QuantParams.whole(fmt, math.ldexp(reach, 1 - bits) / fmt.step, zero_point)

    def _source(self, most_bits: int = 32) -> QuantParams:
        fmt = self.source_format if self.source_format.bits <= most_bits else IntegerFormat(most_bits)
        return self._grid(fmt, _INPUT_REACH, fmt.bits)

    def _target(self, reach: float) -> QuantParams:
        return self._grid(self.target_format, reach, min(self.target_format.bits, _MOST_RESOLVED_BITS))

    def _name(self, stem: str) -> str:
        return stem + "_to_array" * self.is_narrow

    def _activations(self) -> Iterator[Operation]:
        unit, source = self.spec.nonlinear, self._source(settings.INPUT_BITS)
        codes = np.arange(source.low, source.high + 1)
        rows = codes.reshape(-1, math.gcd(len(codes), _ROW))
        for name in (*settings.ACTIVATIONS, "hardswish"):
            target = self._target(1.0 if name in ("sigmoid", "tanh") else _OUTPUT_REACH)
            if name in settings.ACTIVATIONS:
                program = settings.activation(unit, name, 1.0, source, target, self.function)
            else:
                x = settings.inputs_of(source) * source.unit
                program = settings.table_activation(unit, x * np.clip(x + 3, 0, 6) / 6, source, target)
            yield Operation(self._name(name), program, (source,), target, (rows,), purpose="every input code")

    def rows(self, grid: QuantParams, length: int) -> Array:
        """Return flat rows, peaks, equal peaks, means at a half, the ends in turn, and noise of each size."""
        low, zero, high, at = grid.low, grid.zero_point, grid.high, np.arange(length)
        rows = [np.full(length, level) for level in (low, zero - 1, zero, zero + 1, high)]
        pairs = (high, low), (low, high), (zero + 1, zero), (zero - 1, zero), (high, high - 1), (low + 1, low)
        for is_chosen in (at == 0, at == length - 1, at < 2, at < 3, at % 2 == 0):
            rows += [np.where(is_chosen, chosen, rest) for chosen, rest in pairs]
        rows.append(low + (high - low) * at // (length - 1))
        rows += [zero + self.dice.between(-(1 << bits), 1 << bits, length) for bits in range(grid.format.bits)]
        return np.asarray(np.clip(rows, low, high))

    def _softmaxes(self) -> Iterator[Operation]:
        source, target = self._source(settings.INPUT_BITS), self._target(1.0)

        def case(name: str, grid: QuantParams, rows: Array, purpose: str, has_mask: bool = False) -> Operation:
            program = settings.softmax(self.spec.nonlinear, grid, target, has_mask, self.function)
            return Operation(self._name(name), program, (grid,), target, (rows,), purpose=purpose)

        yield case("softmax", source, self.rows(source, _ROW), "the ends, flat rows, one peak and equal peaks")
        yield case("softmax_long", source, self.rows(source, _LONG_ROW), "the same, with large sums")
        pairs = np.stack(np.broadcast_arrays(source.high, np.arange(source.low, source.high + 1)), -1)
        yield case("softmax_pairs", source, pairs, "every input of the exponential")
        scores = QuantParams.whole(IntegerFormat(settings.INPUT_BITS), _INPUT_REACH / -settings.MASKED)
        rows, at = np.maximum(self.rows(scores, _ROW), settings.MASKED + 1), np.arange(_ROW)
        masks = at == 0, at > 0, at < _ROW - 1, at % 2 == 1, at > np.arange(len(rows))[:, None] % _ROW
        masked = [*(np.where(mask, settings.MASKED, rows) for mask in masks), np.full((1, _ROW), settings.MASKED)]
        yield case("softmax_masked", scores, np.concatenate(masked), "masked scores, and a wholly masked row", True)

    def _norms(self) -> Iterator[Operation]:
        source, target = self._source(), self._target(_OUTPUT_REACH)
        aims = (
            ("", _ROW, "the ends, zero variance, one peak and ties"),
            ("_long", _LONG_ROW, "the same, with large sums"),
        )
        for name, subtracts_mean in (("layer_norm", True), ("rms_norm", False)):
            for suffix, length, purpose in aims:
                weight = np.append([1.0, -1.0, 0.0], self.dice.between(-2048, 2048, length - 3) / 1024)
                # Where only the bias is left, as in a flat row, every other output is a tie.
                bias = (self.dice.between(-8, 8, length) + np.arange(1, length + 1) % 2 / 2) * target.unit
                program = settings.norm(self.spec.nonlinear, source, target, subtracts_mean, weight, bias, _EPSILON)
                rows = self.rows(source, length)
                yield Operation(self._name(name + suffix), program, (source,), target, (rows,), purpose=purpose)

    def _product(self) -> Operation:
        source, target = self._source(_PRODUCT_BITS), self._target(_OUTPUT_REACH)
        powers = 1 << np.arange(source.format.bits)
        steps = np.concatenate([[0], powers, 3 * powers, self.dice.between(0, int(powers[-1]), _ROW)])
        codes = np.unique(np.clip(source.zero_point + np.append(steps, -steps), source.low, source.high))
        program = ProductScale.of(self.spec.elementwise, source.unit * source.unit / target.unit)
        operands = tuple(np.meshgrid(codes, codes))
        return Operation(self._name("multiply"), program, (source, source), target, operands, purpose="ends and ties")
