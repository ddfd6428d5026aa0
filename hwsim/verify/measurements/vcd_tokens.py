"""pyvcd's tokens, with the checks that it leaves out: it is silent on a file that is cut short, and has no limits."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

from hwsim.errors import DataError, first_line, needing_extra
from hwsim.verify.measurements import text
from hwsim.verify.measurements.limits import MAX_VCD_TOKEN_BYTES, worded

Token = tuple[str, Any]
"""The name of its kind, and its data."""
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
