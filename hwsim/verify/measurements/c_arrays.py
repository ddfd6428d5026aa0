"""A C array's initializer, rewritten line for line as a plain dump of what a compiler would store."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import NoReturn

from hwsim.errors import DataError, suggest
from hwsim.verify.measurements.contents import MAX_UNWRITTEN_WORDS, MAX_WORDS
from hwsim.verify.measurements.memory_files import line_ends, place, whole_text
from hwsim.verify.measurements.tokens import Source

_ARRAY = re.compile(rb"\b(\w++)\s*+((?:\[[^\[\]]*+\]\s*+)++)(?:\w++\s*+(?:\([^=;]{0,200}\)\s*+)?)?=\s*(?=\{)")
_COMMENT = re.compile(rb"(?s)//[^\n]*|/\*.*?(?:\*/|\Z)")
_DIRECTIVE = re.compile(rb"(?m)^[ \t]*#[^\n]*")
_DEFINE = re.compile(rb"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+([^\n]*)")
_INDEX = re.compile(rb"\[([^\[\]]*)\]")
# One item of a list: the closing braces of the lists that it ends come before its comma.
_ITEM = re.compile(rb"\s*+(?:((?:\[[^\[\]]*+\]\s*+)++)=\s*+)?(?:(\{)|([^{},;]*+)([\s}]*+)([,;{]?))")
_INTEGER = re.compile(rb"(?i)(0x[\da-f]{1,64}|0b[01]{1,256}|0[0-7]{0,64}|[1-9]\d{0,64})[ul]{0,3}")
_FLOAT = re.compile(rb"(?i)([+-]?(?:(?:\d+\.\d*|\.\d+)(?:e[+-]?\d+)?|\d+e[+-]?\d+))[fl]?")
_CAST = re.compile(rb"(?s)\((\w+_t)\)\s*(.*)")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda x, y: abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1),
    ast.LShift: lambda x, y: x << range(64).index(y),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MAX_EXPRESSION_BYTES, _MAX_MACRO_DEPTH = 400, 8

_IntegerType = tuple[int, bool]
"""A type's bits, and whether it is signed."""


def c_source(path: str, name: str | None) -> Source:
    source = _COMMENT.sub(line_ends, whole_text(path))
    macros: dict[bytes, bytes] = {b"INT64_MIN": b"(-0x8000000000000000)"}
    for macro, value in _DEFINE.findall(source):
        if macros.setdefault(macro, value.strip()) != value.strip():
            macros[macro] = macro  # Only the preprocessor knows which definition counts.
    body = _DIRECTIVE.sub(b"#", source)  # The mark stays, so that a directive among the numbers is refused.
    arrays = list(_ARRAY.finditer(body))
    names = dict.fromkeys(array[1].decode() for array in arrays)
    if not names:
        raise DataError(f"{path} holds no array such as x[] = {{ 0x12, 0x34 }};")
    if len(names) > 1 and name not in names:
        raise DataError(f"{path} holds {len(names)} arrays; give --name, and {suggest('', names)}")
    array, *again = (array for array in arrays if array[1].decode() == name or len(names) == 1)
    if again:
        raise DataError(f"{place(path, body, again[0].start())}: the array is defined a second time; keep one")
    return Source(path, _Initializer(path, body, array, macros).dump(), radix=10)


class _Initializer:
    """C's rules: inner braces may be left out, `[i] =` moves on to an element, and elements not given are zero."""

    def __init__(self, path: str, body: bytes, array: re.Match[bytes], macros: dict[bytes, bytes]) -> None:
        self._path, self._body, self._macros, self._position = path, body, macros, array.end()
        self._type = _integer_type(re.split(rb"[;#}]", body[max(array.start() - 200, 0) : array.start()])[-1])
        self._lengths = [_evaluate(length, macros) for length in _INDEX.findall(array[2])]
        if any(length is not None and not 0 < length <= MAX_WORDS for length in self._lengths):
            self._refuse(f"an array's length must be from 1 to {MAX_WORDS:,}")
        # If another header defines the length of a row, the rows count as they are written, and must be alike.
        self._has_known_rows = None not in self._lengths[1:]
        self._row_sizes: dict[int, int] = {}
        self._sizes = [math.prod(n or MAX_WORDS for n in self._lengths[i:]) for i in range(len(self._lengths) + 1)]
        self._is_written = bytearray()
        self._open_lists: list[tuple[int, int]] = []  # Each one's first address and its dimension.
        self._address = 0

    def dump(self) -> bytes:
        body, copied, following, dump = self._body, 0, 0, bytearray()
        while True:
            item = _ITEM.match(body, self._position)
            assert item is not None
            designator, opens, word, closes, end = item.groups()
            self._position = item.start(2 if opens else 3)
            dimension = self._designate(designator) if designator else None
            if opens:
                self._open(dimension)
                self._position = item.end()
                continue
            if not end:
                self._refuse("the array ends without its '};'; is it cut short?")
            if word := word.strip():
                dump += b"\n" * body.count(b"\n", copied, self._position)
                dump += b"@%x " % self._address * (self._address != following) + self._spell(word) + b" "
                self._claim(1)
                self._is_written[self._address] = 1
                self._address = following = self._address + 1
                copied = self._position
            elif designator or (b"}" not in closes and end == b","):
                self._refuse("a word is missing before this comma or brace")
            for _ in range(closes.count(b"}")):
                self._close()
            self._position = item.end()
            if end != (b"," if self._open_lists else b";"):
                self._refuse(f"the array's braces do not pair up before this {end.decode()!r}")
            if end == b";":
                gaps = re.finditer(rb"\0+", self._is_written)
                return bytes(dump) + b"".join(b"@%x " % gap.start() + b"0 " * len(gap[0]) for gap in gaps)

    def _designate(self, designator: bytes) -> int:
        """Move to the element that `[i][j] =` names, and return its dimension."""
        self._address, dimension = self._open_lists[-1]
        for written in _INDEX.findall(designator):
            index = _evaluate(written, self._macros)
            if dimension == len(self._lengths) or index is None or not self._has_known_rows:
                self._refuse("cannot tell which element this index names")
            if not 0 <= index < (self._lengths[dimension] or MAX_WORDS):
                self._refuse(f"the index {index} is outside the array")
            dimension += 1
            self._address += index * self._sizes[dimension]
        return dimension

    def _open(self, dimension: int | None) -> None:
        if dimension is None:
            dimension = self._open_lists[-1][1] + 1 if self._open_lists else 0
            # After numbers whose braces were left out, a list starts the largest element that begins here.
            while self._has_known_rows and 0 < dimension < len(self._lengths):
                if self._address % self._sizes[dimension] == 0:
                    break
                dimension += 1
        if dimension > len(self._lengths):
            self._refuse("the braces are nested more deeply than the array's dimensions")
        if self._open_lists and self._has_known_rows:
            self._claim(self._sizes[dimension])
        self._open_lists.append((self._address, dimension))

    def _close(self) -> None:
        if not self._open_lists:
            self._refuse("the array's braces do not pair up")
        first, dimension = self._open_lists.pop()
        if not self._has_known_rows:
            if self._row_sizes.setdefault(dimension, self._address - first) != self._address - first:
                self._refuse("the rows differ in length, and the file does not define their declared length")
        elif dimension:
            self._address = first + self._sizes[dimension]
        else:
            rows = self._lengths[0] or -(-len(self._is_written) // self._sizes[1])
            self._grow(rows * self._sizes[1])

    def _claim(self, count: int) -> None:
        first, dimension = self._open_lists[-1]
        if self._address + count > first + self._sizes[dimension]:
            self._refuse("there are more numbers than the array's declaration has room for")
        self._grow(self._address + count)
        if self._is_written.find(1, self._address, self._address + count) >= 0:
            self._refuse("this element is initialized a second time")

    def _grow(self, size: int) -> None:
        if size > min(MAX_WORDS, len(self._body) + MAX_UNWRITTEN_WORDS):
            self._refuse(f"the array is past the limit of {MAX_WORDS:,} words, or {MAX_UNWRITTEN_WORDS:,} left out")
        self._is_written += bytes(max(size - len(self._is_written), 0))

    def _spell(self, word: bytes) -> bytes:
        """Write a C number as a word of a dump. Hex and binary stay so, since a dump takes those for bit patterns."""
        if b"#" in word:
            self._refuse("a directive among the numbers is not read; run the preprocessor first")
        types = [self._type]
        if cast := _CAST.fullmatch(word):
            types, word = [_integer_type(cast[1]), self._type], cast[2]
        literal = _INTEGER.fullmatch(word)
        if not literal and (real := _FLOAT.fullmatch(word)):
            return real[1]
        if (value := _integer(word) if literal else _evaluate(word, self._macros)) is None:
            self._refuse(f"{word[:40].decode(errors='replace')!r} is not a number")
        spelt = literal[1] if literal and word[:2].lower() in (b"0x", b"0b") else b"%d" % value
        for bits, is_signed in filter(None, types):
            low = -(1 << (bits - 1)) if is_signed else 0
            if not low <= value < low + (1 << bits):
                value = (value - low) % (1 << bits) + low
                spelt = b"%d'%sh%x" % (bits, b"s" * is_signed, value % (1 << bits))
        return spelt

    def _refuse(self, problem: str) -> NoReturn:
        raise DataError(f"{place(self._path, self._body, self._position)}: {problem}")


def _integer_type(declaration: bytes) -> _IntegerType | None:
    words = declaration.split()
    if exact := re.search(rb"\b(u?)int(8|16|32|64)_t\b", declaration):
        return int(exact[2]), not exact[1]
    is_signed = b"unsigned" not in words
    # The sign of a plain `char` and the width of a `long` depend on the compiler.
    if b"char" in words:
        return (8, is_signed) if b"signed" in words or not is_signed else None
    if b"long" in words:
        return (64, is_signed) if words.count(b"long") == 2 else None
    if b"short" in words:
        return 16, is_signed
    return (32, is_signed) if b"int" in words or not is_signed else None


def _integer(literal: bytes) -> int:
    digits = literal.rstrip(b"uUlL")
    return int(digits, 8 if digits.isdigit() and digits.startswith(b"0") else 0)


def _evaluate(expression: bytes, macros: dict[bytes, bytes]) -> int | None:
    """The value of integer arithmetic on literals and the file's own macros, or None for anything else."""
    if expression.startswith(b"-") and _INTEGER.fullmatch(expression, 1):
        return -_integer(expression[1:])
    for _ in range(_MAX_MACRO_DEPTH):
        if len(expression) > _MAX_EXPRESSION_BYTES:
            return None
        expression = re.sub(rb"\w+", lambda word: macros.get(word[0], word[0]), expression)

    def value_of(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
        if isinstance(node, ast.UnaryOp):
            return _OPERATORS[type(node.op)](value_of(node.operand))
        return operator.index(ast.literal_eval(node))

    if not re.fullmatch(rb"[\w\s()<*/+-]+", expression):
        return None
    try:
        decimal = re.sub(rb"\w+", lambda word: b"%d" % _integer(word[0]), expression)
        return value_of(ast.parse(b" ".join(decimal.split()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError):
        return None
