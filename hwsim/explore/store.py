"""A sweep's results on disk: a folder with one JSON file for each finished point."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import hwsim
from hwsim.errors import FileError, warn
from hwsim.io import StrPath
from hwsim.io.text import read_text
from hwsim.io.writing import replacing

VERSION = 1
KIND = "hwsim sweep"
_HEADER = "store.json"
MAX_BYTES = 256 << 20

Record = dict[str, Any]


@cache
def code_hash() -> str:
    """A hash of hwsim's own source, since a correction can change results between two version numbers."""
    package, digest = Path(hwsim.__file__).parent, hashlib.sha256()
    # Each folder by itself, since a search does not follow the links to formats/ and models/.
    files = [*package.glob("*.py"), *(file for folder in package.iterdir() for file in folder.rglob("*.py"))]
    for file in sorted(files, key=Path.as_posix):
        digest.update(file.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]


def _sealed(key: str, record: object) -> Record:
    content = {"key": key, "point": record}
    # Of the values as they are read back, so that a tool may lay the file out anew.
    text = json.dumps(json.loads(json.dumps(content)), sort_keys=True)
    return content | {"sha256": hashlib.sha256(text.encode()).hexdigest()}


class Store:
    """A file is there whole or not at all, so several sweeps may share a store, and any may be killed."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [file.name for file in self.path.iterdir() if not file.name.startswith(".")]
        except OSError as error:
            raise FileError(f"cannot use {path} as a folder for results: {error.strerror}") from error
        if not names:
            self._write(_HEADER, {"kind": KIND, "version": VERSION})
        header = self._read(_HEADER) or {}
        if _HEADER in names and (header.get("kind") != KIND or "version" not in header):
            whole = json.dumps({"kind": KIND, "version": VERSION})
            raise FileError(f"{self.path / _HEADER} is damaged, or is not a sweep's; a sweep's reads {whole}")
        if header.get("kind") != KIND:
            raise FileError(f"{path} holds other files, and is no sweep's store; name a new folder")
        if header.get("version") != VERSION:
            raise FileError(f"{path} is a store of version {header.get('version')}; this hwsim reads version {VERSION}")

    def get(self, key: str) -> Record | None:
        name = f"point-{key}.json"
        if not (self.path / name).exists():
            return None
        content = self._read(name) or {}
        record = content.get("point")
        # The first files that hwsim wrote have no checksum.
        is_whole = content in ({"key": key, "point": record}, _sealed(key, record))
        if not is_whole or not isinstance(record, dict):
            warn(f"{self.path / name} is damaged, so it is computed again")
            return None
        return record

    def put(self, key: str, record: Record) -> None:
        self._write(f"point-{key}.json", _sealed(key, record))

    def _read(self, name: str) -> Record | None:
        try:
            content = json.loads(read_text(self.path / name, MAX_BYTES))
        except (FileError, ValueError, RecursionError):
            return None
        return content if isinstance(content, dict) else None

    def _write(self, name: str, content: Record) -> None:
        with replacing(self.path / name) as scratch:
            scratch.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="utf-8")
