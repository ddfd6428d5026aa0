"""Xilinx .coe, Intel .mif and C arrays, rewritten line for line as plain dumps."""

import re

from hwsim.errors import DataError, suggest
from hwsim.verify.measurements import text
from hwsim.verify.measurements.limits import MAX_UNWRITTEN_WORDS, MAX_WHOLE_BYTES, MAX_WORDS
from hwsim.verify.measurements.tokens import Source
from hwsim.verify.words import MAX_WORD_BITS

_MIF_RADIXES = {b"bin": 2, b"oct": 8, b"dec": 10, b"uns": 10, b"hex": 16}
_MIF_ENTRY = re.compile(rb"(\s*)(?:(\w+)|\[\s*(\w+)\s*\.\.\s*(\w+)\s*\])\s*:([^:;@#/]*);")
_C_ARRAY = re.compile(rb"\b(\w++)\s*+(?:\[[^\[\]]*+\]\s*+)++(?:\w++\s*+(?:\([^=;]{0,200}\)\s*+)?)?=\s*\{")
_C_COMMENT = re.compile(rb"(?s)//[^\n]*|/\*.*?(?:\*/|\Z)")
_C_DIRECTIVE = re.compile(rb"(?m)^[ \t]*#[^\n]*")


def coe_source(path: str) -> Source:
    # A semicolon ends a statement, and makes the rest of its line a comment.
    body = re.sub(rb"(?m)^[ \t]*;.*", b"", text.whole(path))
    radix = re.search(rb"(?i)radix\s*=\s*(\w*)", body)
    vector = re.search(rb"(?i)(?:memory_initialization_vector|coefdata)\s*=", re.sub(rb";.*", _spaces, body))
    if radix and not vector:  # Some tools do put both on one line.
        vector = re.search(rb"(?i)memory_initialization_vector\s*=", body)
    if not radix or not vector:
        raise DataError(f"{path} has no memory_initialization_{'vector' if radix else 'radix'}")
    if radix[1] not in (b"2", b"10", b"16"):
        raise DataError(f"{_at(path, body, radix.start())}: the radix must be 2, 10 or 16")
    if (end := body.find(b";", vector.end())) < 0:
        raise DataError(f"{_at(path, body, len(body.rstrip()))}: the vector ends without its ';'; is it cut short?")
    if rest := re.compile(rb";.*+\s*+(?!\w+\s*=)\S").match(body, end):
        raise DataError(f"{_at(path, body, rest.end())}: the words go on after the ';' that ends their vector")
    return Source(path, _only(path, body, vector.end(), end), separator=",", radix=int(radix[1]), is_memory=True)


def c_source(path: str, name: str | None) -> Source:
    # Only a directive's mark stays, to show where it was.
    body = _C_DIRECTIVE.sub(b"#", _C_COMMENT.sub(_line_ends, text.whole(path)))
    declared = [(found[1].decode(), found.end()) for found in _C_ARRAY.finditer(body)]
    arrays = dict(declared)
    if not arrays:
        raise DataError(f"{path} holds no array such as x[] = {{ 0x12, 0x34 }};")
    if len(arrays) > 1 and name not in arrays:
        raise DataError(f"{path} holds {len(arrays)} arrays; give --name, and {suggest('', arrays)}")
    start, *again = (at for own, at in declared if own == name or len(arrays) == 1)
    if again:
        raise DataError(f"{_at(path, body, again[0])}: the array is defined a second time; keep one")
    if (end := body.find(b";", start)) < 0:
        raise DataError(f"{_at(path, body, len(body.rstrip()))}: the array ends without its '}};'; is it cut short?")
    if not (inside := body[start:end].rstrip()).endswith(b"}") or inside.count(b"{") + 1 != inside.count(b"}"):
        raise DataError(f"{_at(path, body, end)}: the array's braces do not pair up before this ';'")
    words = _only(path, body, start, end).translate(bytes.maketrans(b"{}", b"  "))
    words = re.sub(rb"(?<=[\da-fA-F])[uUlL]{1,3}\b|\(\w+_t\)", b"", words)  # Suffixes and casts.
    words = re.sub(rb"(?<![\w.+-])([+-]?)0(?=\d+\b(?!\.))", rb"\1'o", words)  # A leading zero means octal.
    return Source(path, words, separator=",", radix=10)


def mif_source(path: str) -> Source:
    body = re.sub(rb"--[^\n]*|%[^%]*%", _line_ends, text.whole(path))
    if not (begin := re.search(rb"(?i)\bcontent\s+begin\b", body)):
        if b"=" in body:
            raise DataError(f"{path} has no CONTENT BEGIN")
        return Source(path, radix=2)  # Xilinx's files of this name are bare binary words.
    settings = {found[1].lower(): found for found in re.finditer(rb"\b(\w+)\s*=\s*(\w+)\s*;", body[: begin.start()])}
    address_radix, data_radix = (_mif_radix(path, body, settings.get(key)) for key in (b"address_radix", b"data_radix"))
    width = _mif_size(path, body, settings.get(b"width"), "WIDTH", MAX_WORD_BITS)
    depth = _mif_size(path, body, settings.get(b"depth"), "DEPTH", MAX_WORDS)
    dump, at, in_ranges = bytearray(b"\n" * body.count(b"\n", 0, begin.end())), begin.end(), 0
    while entry := _MIF_ENTRY.match(body, at):
        words = entry[5].split()
        try:
            first = int(entry[2] or entry[3], address_radix)
            last = int(entry[4], address_radix) if entry[4] else first + len(words) - 1
        except ValueError:
            break
        if not words or not first <= last < depth:
            problem = f"the addresses are outside the DEPTH of {depth}" if words else "the address has no word"
            raise DataError(f"{_at(path, body, entry.end(1))}: {problem}")
        if entry[4]:
            times, rest = divmod(last - first + 1, len(words))
            in_ranges, size = in_ranges + last - first + 1, len(dump) + (times + 1) * len(entry[5])
            if last - first >= MAX_UNWRITTEN_WORDS or in_ranges > MAX_WORDS or size > MAX_WHOLE_BYTES:
                raise DataError(f"{_at(path, body, entry.end(1))}: the ranges are past the limit on their length")
            data = (b" ".join(words) + b" ") * times + b" ".join(words[:rest]) + b"\n" * entry[5].count(b"\n")
        else:
            data = entry[5]
        dump += b"%s@%x %s " % (b"\n" * body.count(b"\n", at, entry.start(5)), first, data)
        at = entry.end()
    if not re.fullmatch(rb"(?i)\s*+end\s*+;?\s*+", rest_of_file := body[at:]):
        if not rest_of_file.strip():
            raise DataError(f"{_at(path, body, at)}: the file stops without END; is it cut short?")
        raise DataError(f"{_at(path, body, len(body) - len(rest_of_file.lstrip()))}: expected 'address : word;' or END")
    return Source(path, bytes(dump), radix=data_radix, bits=width, depth=depth, is_memory=True)


def _mif_radix(path: str, body: bytes, setting: re.Match[bytes] | None) -> int:
    if setting and setting[2].lower() not in _MIF_RADIXES:
        raise DataError(f"{_at(path, body, setting.start())}: the radix must be BIN, OCT, DEC, UNS or HEX")
    return _MIF_RADIXES[setting[2].lower()] if setting else 16


def _mif_size(path: str, body: bytes, setting: re.Match[bytes] | None, key: str, limit: int) -> int:
    if not setting:
        raise DataError(f"{path} has no {key}")
    if not (setting[2].isdigit() and len(setting[2]) < 20 and 0 < int(setting[2]) <= limit):
        raise DataError(f"{_at(path, body, setting.start())}: {key} must be from 1 to {limit:,}")
    return int(setting[2])


def _only(path: str, body: bytes, start: int, end: int) -> bytes:
    """A list of words, on the lines that it had."""
    if gap := re.compile(rb",\s*,").search(body, start, end):
        raise DataError(f"{_at(path, body, gap.end())}: a word is missing between two commas")
    # A dump would take these for an address and a comment.
    if stray := re.compile(rb"[@#]").search(body, start, end):
        raise DataError(f"{_at(path, body, stray.start())}: {stray[0].decode()!r} has no place among the words")
    return b"\n" * body.count(b"\n", 0, start) + body[start:end]


def _line_ends(found: re.Match[bytes]) -> bytes:
    return b" " + b"\n" * found[0].count(b"\n")


def _spaces(found: re.Match[bytes]) -> bytes:
    return b" " * len(found[0])


def _at(path: str, body: bytes, position: int) -> str:
    line = body.count(b"\n", 0, position) + 1
    return f"{path}, line {line}"
