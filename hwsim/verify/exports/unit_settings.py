"""A unit's settings as constants for the manifest and memories for files, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.graph.trace import ProductScale
from hwsim.reference import nonlinear
from hwsim.verify.vectors.signals import UNIT_MEMORIES, Signal
from hwsim.verify.words import Word

_KINDS: dict[str, Any] = {
    "activation": nonlinear.Activation,
    "softmax": nonlinear.Softmax,
    "norm": nonlinear.Norm,
    "multiply": ProductScale,
    "scale": nonlinear.Scale,
    "table": nonlinear.Table,
    "polynomial_exp": nonlinear.PolynomialExp,
    "shift_exp": nonlinear.ShiftExp,
    "polynomial_gate": nonlinear.PolynomialGate,
    "logistic": nonlinear.Logistic,
}
_NAMES = {part: kind for kind, part in _KINDS.items()}


def described(settings: Any) -> tuple[dict[str, Any], dict[str, Signal]]:
    """Each field under the reference's name for it. A list of numbers gives way to the name of its memory."""
    constants: dict[str, Any] = {"kind": _NAMES[type(settings)]}
    memories: dict[str, Signal] = {}
    for key, value in settings._asdict().items():
        if type(value) in _NAMES:
            constants[key], inner = described(value)
            memories |= inner
        elif key in UNIT_MEMORIES:
            constants[key] = UNIT_MEMORIES[key]
            memories[UNIT_MEMORIES[key]] = Signal(np.array(value, np.int64), _word(key, value))
        else:
            constants[key] = value
    return constants, memories


def _word(key: str, numbers: tuple[int, ...]) -> Word:
    if key == "offsets":
        return Word(64)
    signed = key == "multipliers" or min(numbers) < 0
    return Word(max(~min(numbers), max(numbers), 1).bit_length() + signed, signed)


def restored(constants: dict[str, Any], read: Callable[[str], Array]) -> Any:
    def field(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return restored(value, read)
        if key in UNIT_MEMORIES:
            return tuple(read(value).tolist())
        if key == "rounding":
            return Rounding(value)
        if not isinstance(value, int | None):
            raise ValueError(f"its {key} is no integer")
        return value

    return _KINDS[constants["kind"]](**{key: field(key, value) for key, value in constants.items() if key != "kind"})
