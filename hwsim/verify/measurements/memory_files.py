"""Xilinx .coe, Intel .mif and ModelSim memory files, rewritten line for line as plain dumps."""

import re
from itertools import pairwise, zip_longest

from hwsim.errors import DataError
from hwsim.io import text
from hwsim.verify.measurements.contents import MAX_UNWRITTEN_WORDS, MAX_WHOLE_BYTES, MAX_WORDS
from hwsim.verify.measurements.tokens import Source
from hwsim.verify.words import MAX_WORD_BITS

_MIF_RADIXES = {b"bin": 2, b"oct": 8, b"dec": 10, b"uns": 10, b"hex": 16}
_MIF_ENTRY = re.compile(rb"(\s*)(?:(\w+)|\[\s*(\w+)\s*\.\.\s*(\w+)\s*\])\s*:([^:;@#/]*);")
_MODELSIM_HEADER = re.compile(r"(?m)^\s*//.*\bformat=(?:mti|hex|bin)\b.*\bdataradix=.*")
# Symbolic data is binary digits, or VHDL's levels: L and H are weak, and U, W and - have no value.
_MODELSIM_RADIXES = {"b": 2, "s": 2, "o": 8, "d": 10, "u": 10, "h": 16}
_VHDL_LEVELS = bytes.maketrans(b"LHUW-", b"01zzz")
_MODELSIM_LINE = re.compile(rb"\s*+(?:@(\w++)|(\w++)\s*+:)?([^@:#/]*+)")


def whole_text(path: str) -> bytes:
    return b"".join(text.chunks(path, MAX_WHOLE_BYTES))


def coe_source(path: str) -> Source:
    # A semicolon ends a statement, and makes the rest of its line a comment.
    body = re.sub(rb"(?m)^[ \t]*;.*", b"", whole_text(path))
    radix = re.search(rb"(?i)radix\s*=\s*(\w*)", body)
    vector = re.search(rb"(?i)(?:memory_initialization_vector|coefdata)\s*=", re.sub(rb";.*", _spaces, body))
    if radix and not vector:  # Some tools do put both on one line.
        vector = re.search(rb"(?i)memory_initialization_vector\s*=", body)
    if not radix or not vector:
        raise DataError(f"{path} has no memory_initialization_{'vector' if radix else 'radix'}")
    if radix[1] not in (b"2", b"10", b"16"):
        raise DataError(f"{place(path, body, radix.start())}: the radix must be 2, 10 or 16")
    if (end := body.find(b";", vector.end())) < 0:
        raise DataError(f"{place(path, body, len(body.rstrip()))}: the vector ends without its ';'; is it cut short?")
    if rest := re.compile(rb";.*+\s*+(?!\w+\s*=)\S").match(body, end):
        raise DataError(f"{place(path, body, rest.end())}: the words go on after the ';' that ends their vector")
    return Source(path, _only(path, body, vector.end(), end), separator=",", radix=int(radix[1]), is_memory=True)


def modelsim_source(path: str, head: str) -> Source | None:
    """What ModelSim's and Questa's `mem save` writes. None if `head`, the file's first lines, has no such header."""
    if not (header := _MODELSIM_HEADER.search(head)):
        return None
    settings = dict(re.findall(r"(\w+)=(\w)", header[0]))
    address_radix, radix = (_MODELSIM_RADIXES.get(settings.get(key, "h")) for key in ("addressradix", "dataradix"))
    if not address_radix or not radix:
        raise DataError(f"{path} has a radix that is not read; save it with -dataradix hex -addressradix hex")
    body = re.sub(rb"//.*", b"", whole_text(path))
    # Here 0x12 always has an unknown digit, which z says without looking like a prefix.
    body = (body.translate(_VHDL_LEVELS) if radix == 2 else body).lower().replace(b"x", b"z")
    *others, last = [len(word) for word in body[-MAX_WORD_BITS:].split()[-4:] if word.isalnum()] or [0]
    if radix != 10 and len(set(others)) == 1 and last < others[0] and text.ends_within_a_word(path):
        raise DataError(f"{place(path, body, len(body.rstrip()))}: the last word is short; is the file cut short?")
    if not re.search(rb"[@:*]", body):
        return Source(path, body, radix=radix, is_memory=True)
    rows: list[tuple[int, int | None, list[bytes]]] = []
    for number, line in enumerate(body.split(b"\n"), 1):
        try:
            if not (parts := _MODELSIM_LINE.fullmatch(line)):
                raise ValueError
            address = int(parts[1] or parts[2], address_radix) if parts[1] or parts[2] else None
        except ValueError:
            raise DataError(f"{path}, line {number}: expected one address, and then its words") from None
        if (words := parts[3].split()) or address is not None:
            rows.append((number, address, words))
    return Source(path, _modelsim_dump(path, rows), radix=radix, is_memory=True)


def _modelsim_dump(path: str, rows: list[tuple[int, int | None, list[bytes]]]) -> bytes:
    """Each row is a line's number, its address and its words. A memory declared as [255:0] is saved downwards."""
    starts = [(address, len(words)) for _, address, words in rows if address is not None]
    if len(starts) > 1:
        is_descending = all(one[0] - one[1] >= following[0] for one, following in pairwise(starts))
    else:
        is_descending = any(0 < address == count - 1 for address, count in starts)
    step, dump, line, address, previous = -1 if is_descending else 1, bytearray(), 1, 0, list[bytes]()
    for (number, stated, words), following in zip_longest(rows, rows[1:]):
        address = address if stated is None else stated
        if words == [b"*"]:  # -compress repeats the line above as far as the next address.
            count = -1 if following is None or following[1] is None else (following[1] - address) * step
            if not previous or count < 0 or count % len(previous):
                raise DataError(f"{path}, line {number}: cannot tell how many lines * stands for; omit -compress")
            if count > MAX_UNWRITTEN_WORDS or len(dump) + count * len(previous[0]) > MAX_WHOLE_BYTES:
                raise DataError(f"{path}, line {number}: the repeated lines are past the limit on their length")
            words = previous * (count // len(previous))
        else:
            previous = words
        if (first := address - len(words) + 1 if is_descending else address) < 0:
            raise DataError(f"{path}, line {number}: the words run on below address 0")
        dump += b"%s@%x %s" % (b"\n" * (number - line), first, b" ".join(words[::step]))
        line, address = number, address + step * len(words)
    return bytes(dump)


def mif_source(path: str) -> Source:
    body = re.sub(rb"--[^\n]*|%[^%]*%", line_ends, whole_text(path))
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
            raise DataError(f"{place(path, body, entry.end(1))}: {problem}")
        if entry[4]:
            times, rest = divmod(last - first + 1, len(words))
            in_ranges, size = in_ranges + last - first + 1, len(dump) + (times + 1) * len(entry[5])
            if last - first >= MAX_UNWRITTEN_WORDS or in_ranges > MAX_WORDS or size > MAX_WHOLE_BYTES:
                raise DataError(f"{place(path, body, entry.end(1))}: the ranges are past the limit on their length")
            data = (b" ".join(words) + b" ") * times + b" ".join(words[:rest]) + b"\n" * entry[5].count(b"\n")
        else:
            data = entry[5]
        dump += b"%s@%x %s " % (b"\n" * body.count(b"\n", at, entry.start(5)), first, data)
        at = entry.end()
    if not re.fullmatch(rb"(?i)\s*+end\s*+;?\s*+", rest_of_file := body[at:]):
        if not rest_of_file.strip():
            raise DataError(f"{place(path, body, at)}: the file stops without END; is it cut short?")
        raise DataError(
            f"{place(path, body, len(body) - len(rest_of_file.lstrip()))}: expected 'address : word;' or END"
        )
    return Source(path, bytes(dump), radix=data_radix, bits=width, depth=depth, is_memory=True)


def _mif_radix(path: str, body: bytes, setting: re.Match[bytes] | None) -> int:
    if setting and setting[2].lower() not in _MIF_RADIXES:
        raise DataError(f"{place(path, body, setting.start())}: the radix must be BIN, OCT, DEC, UNS or HEX")
    return _MIF_RADIXES[setting[2].lower()] if setting else 16


def _mif_size(path: str, body: bytes, setting: re.Match[bytes] | None, key: str, limit: int) -> int:
    if not setting:
        raise DataError(f"{path} has no {key}")
    if not (setting[2].isdigit() and len(setting[2]) < 20 and 0 < int(setting[2]) <= limit):
        raise DataError(f"{place(path, body, setting.start())}: {key} must be from 1 to {limit:,}")
    return int(setting[2])


def _only(path: str, body: bytes, start: int, end: int) -> bytes:
    """A list of words, on the lines that it had."""
    if gap := re.compile(rb",\s*,").search(body, start, end):
        raise DataError(f"{place(path, body, gap.end())}: a word is missing between two commas")
    # A dump would take these for an address and a comment.
    if stray := re.compile(rb"[@#]").search(body, start, end):
        raise DataError(f"{place(path, body, stray.start())}: {stray[0].decode()!r} has no place among the words")
    return b"\n" * body.count(b"\n", 0, start) + body[start:end]


def line_ends(found: re.Match[bytes]) -> bytes:
    return b" " + b"\n" * found[0].count(b"\n")


def _spaces(found: re.Match[bytes]) -> bytes:
    return b" " * len(found[0])


def place(path: str, body: bytes, position: int) -> str:
    line = body.count(b"\n", 0, position) + 1
    return f"{path}, line {line}"
