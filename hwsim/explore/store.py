"""A sweep's results on disk: a folder with one JSON file for each finished point."""

import json
import warnings
from pathlib import Path
from typing import Any, Literal

from hwsim.errors import FileError, HwsimWarning
from hwsim.files import StrPath, read_text, replacing

VERSION = 1
KIND = "hwsim sweep"
_HEADER = "store.json"
_MAX_BYTES = 1 << 28

Record = dict[str, Any]
Section = Literal["point", "float"]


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
        if header.get("kind") != KIND:
            raise FileError(f"{path} holds other files, and is no sweep's store; name a new folder")
        if header.get("version") != VERSION:
            raise FileError(f"{path} is a store of version {header.get('version')}; this hwsim reads version {VERSION}")

    def get(self, section: Section, key: str) -> Record | None:
        name = f"{section}-{key}.json"
        if not (self.path / name).exists():
            return None
        content = self._read(name) or {}
        if content.get("key") != key or not isinstance(record := content.get(section), dict):
            warnings.warn(f"{self.path / name} is damaged, so it is computed again", HwsimWarning, stacklevel=2)
            return None
        return record

    def put(self, section: Section, key: str, record: Record) -> None:
        self._write(f"{section}-{key}.json", {"key": key, section: record})

    def _read(self, name: str) -> Record | None:
        try:
            content = json.loads(read_text(self.path / name, _MAX_BYTES))
        except (FileError, ValueError, RecursionError):
            return None
        return content if isinstance(content, dict) else None

    def _write(self, name: str, content: Record) -> None:
        with replacing(self.path / name) as scratch:
            scratch.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="utf-8")
