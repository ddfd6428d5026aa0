"""The samples of one signal in a VCD file."""

import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from hwsim.errors import DataError, first_line, needing_extra, suggest
from hwsim.io import text
from hwsim.io.text import worded
from hwsim.verify.measurements.contents import (
    MAX_VCD_NAME_LENGTH,
    MAX_VCD_NAMES_BYTES,
    MAX_VCD_SIGNALS,
    MAX_VCD_TOKEN_BYTES,
    Patterns,
    Reading,
    Scalars,
    check_size,
)
from hwsim.verify.words import MAX_WORD_BITS

Token = tuple[str, Any]
"""The name of a token's kind, and its data."""
CHANGES = ("CHANGE_SCALAR", "CHANGE_VECTOR", "CHANGE_REAL")
# This comes out as the last token only if the file's own last one was whole.
_END_MARK, _END_KIND = b"$upscope $end\n", "UPSCOPE"
# pyvcd takes only ASCII, even in a date or a comment.
_AS_ASCII = bytes(min(byte, 127) for byte in range(256))


class _Feed(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._chunks, self._rest = path, chain(text.chunks(path), [_END_MARK]), io.BytesIO()
        self.since_last_token = 0

    def readinto(self, buffer: Any) -> int:
        if self.since_last_token > MAX_VCD_TOKEN_BYTES:
            raise DataError(f"{self._path} has a value or a comment longer than {worded(MAX_VCD_TOKEN_BYTES)}")
        while not (count := self._rest.readinto(buffer)) and (chunk := next(self._chunks, None)):
            self._rest = io.BytesIO(chunk.translate(_AS_ASCII))
        self.since_last_token += count
        return count


def tokens_of(path: str) -> Iterator[Token]:
    with needing_extra("rtl", f"reading {path}"):
        from vcd.reader import VCDParseError, tokenize
    feed, codes, last, line = _Feed(path), set[str](), None, 1
    try:
        for token in tokenize(feed):
            kind, data, feed.since_last_token = token.kind.name, token.data, 0
            if last is not None:
                yield last
            last, line = (kind, data), token.span.start.line
            if kind == "VAR":
                codes.add(token.var.id_code)
            elif kind in CHANGES and getattr(data, "id_code", None) not in codes:
                raise DataError(f"{path}, line {line}: this changes no declared signal; is the file cut short?")
    except DataError:
        raise
    except VCDParseError as error:
        problem = first_line(error).partition(": ")[2]
        raise DataError(f"{path}, line {error.loc.line}: this is not VCD ({problem})") from error
    except ValueError as error:
        raise DataError(f"{path}, after line {line}: this is not VCD ({first_line(error)})") from error
    if last is None or last[0] != _END_KIND:
        raise DataError(f"{path}, line {line}: this never ends; is the file cut short?")


# A number, or digits of which some are not 0 or 1.
_Value = int | float | str
_REAL_TYPES = ("real", "realtime", "shortreal", "real_parameter")
# VHDL's weak levels have a value; its other states have none.
_WEAK_LEVELS = str.maketrans("lLhH", "0011")


@dataclass(frozen=True)
class _Signal:
    path: str
    span: str
    code: str
    bits: int
    is_real: bool


def read_signal(path: str, reading: Reading) -> Patterns | Scalars:
    tokens = tokens_of(path)
    signals = _declared(path, tokens)
    if reading.name is None:
        raise DataError(f"{path} has {len(signals)} signals; give --name, and {suggest('', _names(signals))}")
    signal = _find(path, signals, reading.name)
    clock, valid = (
        _control(path, signals, name, flag) for name, flag in ((reading.clock, "clock"), (reading.valid, "valid"))
    )
    size = 8 if signal.is_real else -(-signal.bits // 8)
    times, data, masks, reals = array("Q"), bytearray(), bytearray(), array("d")
    for time, value in _samples(tokens, signal.code, clock, valid):
        if not 0 <= time < 1 << 64:
            raise DataError(f"{path} has a time past the limit of 64 bits")
        times.append(time)
        check_size(path, len(times), size)
        if signal.is_real:
            if isinstance(value, int) and value >> 53:
                raise DataError(f"{path}, time {time}: the value is no real number, as those of {signal.path} are")
            reals.append(0 if isinstance(value, str) else value)
            masks.append(isinstance(value, str))
            continue
        known, mask = _bits(value, signal.bits)
        if isinstance(value, float) or (known | mask) >> signal.bits:
            raise DataError(f"{path}, time {time}: the value does not fit the {signal.bits} bits of {signal.path}")
        data += known.to_bytes(size, "big")
        masks += mask.to_bytes(size, "big")
    if not times:
        raise DataError(f"{path} has no samples of {signal.path}{'; check --clock and --valid' * bool(clock or valid)}")
    common: dict[str, Any] = {
        "path": path,
        "shape": (len(times),),
        "where": lambda index: f"{path}, time {times[index]}",
        "notes": () if clock else ("sampled at each change, so a repeated value counts once; see --clock",),
    }
    if signal.is_real:
        return Scalars(items=np.array(reals), unknown=np.frombuffer(masks, bool), **common)
    rows, unknown = (np.frombuffer(buffer, np.uint8).reshape(-1, size) for buffer in (data, masks))
    return Patterns(items=rows, unknown=unknown, bits=signal.bits, **common)


def _declared(path: str, tokens: Iterator[Token]) -> list[_Signal]:
    prefixes, signals, size = [""], list[_Signal](), 0
    for kind, data in tokens:
        if kind == "ENDDEFINITIONS":
            break
        if kind == "SCOPE":
            prefixes.append(f"{prefixes[-1]}{data.ident}.")
        elif kind == "UPSCOPE" and len(prefixes) > 1:
            prefixes.pop()
        elif kind == "VAR":
            name, span = prefixes[-1] + data.reference, data.ref_str.removeprefix(data.reference)
            signals.append(_Signal(name, span, data.id_code, data.size, data.type_.value in _REAL_TYPES))
            if (size := size + len(name)) > MAX_VCD_NAMES_BYTES:
                raise DataError(f"{path}: its signals' names together are over {worded(MAX_VCD_NAMES_BYTES)}")
        if len(prefixes[-1]) > MAX_VCD_NAME_LENGTH:
            raise DataError(f"{path} nests its scopes past the limit of {MAX_VCD_NAME_LENGTH:,} characters in a name")
        if len(signals) > MAX_VCD_SIGNALS:
            raise DataError(f"{path} has more than the limit of {MAX_VCD_SIGNALS:,} signals")
    return signals


def _names(signals: list[_Signal]) -> list[str]:
    return [signal.path + signal.span for signal in signals]


def _find(path: str, signals: list[_Signal], name: str) -> _Signal:
    wanted = re.sub(r"\s", "", name)
    spellings = [(signal, spelt) for signal in signals for spelt in (signal.path, signal.path + signal.span)]
    matches = [signal for signal, spelt in spellings if spelt == wanted]
    matches = matches or [signal for signal, spelt in spellings if spelt.endswith(f".{wanted}")]
    if not signals:
        raise DataError(f"{path} declares no signals")
    if not matches:
        leaves = {signal.path.rpartition(".")[2]: signal for signal in signals}
        near = suggest(wanted, leaves if "." not in wanted else _names(signals))
        raise DataError(f"{path} has no signal {name!r}; {near}")
    # A port and the net on it are one signal under two names.
    if len({signal.code for signal in matches}) > 1:
        raise DataError(f"{path} has several signals called {name!r}; {suggest('', _names(matches))}")
    if not 0 < matches[0].bits <= MAX_WORD_BITS:
        raise DataError(f"{path}: {matches[0].path} must have from 1 to {MAX_WORD_BITS:,} bits")
    return matches[0]


def _control(path: str, signals: list[_Signal], name: str | None, flag: str) -> str | None:
    if name is None:
        return None
    if (signal := _find(path, signals, name)).bits != 1:
        raise DataError(f"{path}: --{flag} takes a signal of 1 bit, and {signal.path} has {signal.bits}")
    return signal.code


def _samples(tokens: Iterator[Token], code: str, clock: str | None, valid: str | None) -> Iterator[tuple[int, _Value]]:
    """Only the values that stand at the end of a time step count, as their order within it means nothing."""
    before: dict[str | None, _Value] = {}
    for time, now in _steps(tokens, {code, clock, valid}):
        if clock:
            # The values with which a recording starts or resumes are no edges.
            is_due, seen = bool(before and now) and _is_posedge(before.get(clock), now.get(clock)), before
        else:
            is_due, seen = code in now and any(now.get(key) != before.get(key) for key in (code, valid)), now
        if is_due and (valid is None or seen.get(valid) == 1):
            value = seen.get(code)
            yield time, "x" if value is None else value
        before = dict(now)


def _is_posedge(before: _Value | None, after: _Value | None) -> bool:
    """As in Verilog: from 0 to anything else, or from x or z to 1."""
    return before != after and (before == 0 or after == 1)


def _steps(tokens: Iterator[Token], codes: set[str | None]) -> Iterator[tuple[int, dict[Any, _Value]]]:
    """The signals' values after each time step that changes one. After $dumpoff they have none, rather than x."""
    time, now, has_changed, is_on = 0, dict[Any, _Value](), False, True
    for kind, data in tokens:
        if kind == "CHANGE_TIME":
            if has_changed and data != time:
                yield time, now
                has_changed = False
            time = data
        elif kind == "DUMPOFF":
            yield from [(time, now)] * has_changed + [(time, {})]
            now, has_changed, is_on = {}, False, False
        elif kind == "DUMPON":
            is_on = True
        elif is_on and kind in CHANGES and data.id_code in codes:
            value, has_changed = data.value, True
            if isinstance(value, str):
                value = value.translate(_WEAK_LEVELS)
                value = value if value.strip("01") else int(value or "0", 2)
            now[data.id_code] = value
    if has_changed:
        yield time, now


def _bits(value: _Value, bits: int) -> tuple[int, int]:
    """The known bits, and a mask of the others."""
    if not isinstance(value, str):
        return (value if isinstance(value, int) else 0), 0
    full = value.rjust(bits, "0" if value[0] in "01" else "x")
    return int(re.sub("[^01]", "0", full), 2), int(re.sub("[^0]", "1", full.replace("1", "0")), 2)
