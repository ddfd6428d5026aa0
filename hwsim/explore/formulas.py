"""A factor in a table of costs that depends on the hardware, such as `input_bits * weight_bits / 64`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from hwsim.errors import DataError, suggest

VARIABLES = {
    **dict.fromkeys(("input_bits", "weight_bits", "accumulator_bits", "rows", "cols"), ""),
    "adc_bits": "an analog array with adc.bits",
    "clock_mhz": "array.clock_mhz",
    "sram_kib": "memory.sram_kib",
    **dict.fromkeys(("gates", "flip_flops"), "a PE in Verilog"),
}
"""Each with what a spec needs in order to have it."""
MAX_LENGTH = 200
_FUNCTIONS: dict[str, Callable[..., float]] = {"sqrt": math.sqrt, "log2": math.log2, "min": min, "max": max}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
}
_Values = Mapping[str, float | None]


@lru_cache(maxsize=64)
def parsed(text: str) -> Callable[[_Values], float]:
    if len(text) > MAX_LENGTH:
        raise DataError(f"a formula has at most {MAX_LENGTH} characters")
    try:
        tree = ast.parse("1*" + text.casefold().replace("^", "**").replace("×", "*"), mode="eval").body
    except (SyntaxError, ValueError):
        raise DataError(f"'{text}' is no formula; one reads like 2 pJ * input_bits / 8") from None
    if not isinstance(tree, ast.BinOp) or isinstance(tree.op, ast.Add | ast.Sub):
        raise DataError(f"put the sum in '{text}' in brackets, since the unit multiplies all of it")
    compute = _compiled(tree, text)

    def factor(values: _Values) -> float:
        try:
            if 0 <= (found := float(compute(values))) < 1e100:
                return found
        except (ArithmeticError, TypeError, ValueError) as error:
            if isinstance(error, DataError):
                raise
        raise DataError(f"'{text}' is no number from 0 up on this accelerator")

    return factor


def _compiled(node: ast.expr, text: str) -> Callable[[_Values], Any]:
    match node:
        case ast.Constant(int() | float() as number):
            return lambda values: float(number)
        case ast.Name(name) if name in VARIABLES:
            return lambda values: _value(name, values)
        case ast.Name(name):
            raise DataError(f"a formula has no '{name}'; {suggest(name, VARIABLES)}")
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            function, operands = _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            function, operands = _OPERATORS[type(op)], [operand]
        case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
            function = _FUNCTIONS[name]
        case _:
            raise DataError(f"'{text}' may hold only numbers, names, + - * / ^ and {', '.join(_FUNCTIONS)}")
    parts = [_compiled(operand, text) for operand in operands]
    return lambda values: function(*(part(values) for part in parts))


def _value(name: str, values: _Values) -> float:
    if (found := values[name]) is None:
        raise DataError(f"the table's {name} needs {VARIABLES[name]}")
    return found
