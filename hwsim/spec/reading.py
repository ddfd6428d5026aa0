"""Specs as YAML: presets, users' files, and KEY=VALUE settings."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hwsim.errors import SpecError, suggest
from hwsim.io import StrPath
from hwsim.io.spelling import plain_key
from hwsim.io.text import read_text
from hwsim.io.writing import replacing
from hwsim.spec.analog import ARRAY_KEYS
from hwsim.spec.arrays import FILE_NAME, array_of, is_packed
from hwsim.spec.conditions import chosen
from hwsim.spec.keys import datapath_keys, flatten
from hwsim.spec.model import Spec
from hwsim.spec.pe_keys import PATH_KEYS, by_entry, paths, split_entry
from hwsim.spec.yaml_text import Loader, as_yaml, parsing

MAX_BYTES = 256_000
_PRESETS = Path(__file__).parent / "presets"
_TABLE_NAMES = {"multiplier", *(key.rpartition(".")[2] for key in ARRAY_KEYS)}


class _Loader(Loader):
    """Tables lie beside the file that names them."""

    folder = Path()

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        settings = super().construct_mapping(node, deep)
        for key, value in settings.items():
            name = plain_key(key).rpartition(".")[2]
            if name in _TABLE_NAMES and isinstance(value, str) and FILE_NAME.fullmatch(value):
                settings[key] = os.path.abspath(self.folder / os.path.expanduser(value))
        return settings


def _with_sources(document: Any, place: Callable[[str], str], key: str = "") -> Any:
    """The document with each path of a Verilog source or an include folder put through `place`."""
    if document is not None and plain_key(key).endswith(tuple(f".{known}" for known in PATH_KEYS)):
        return [place(path) for path in paths(document)]
    if isinstance(document, Mapping):
        return {name: _with_sources(item, place, f"{key}.{name}") for name, item in document.items()}
    return document


@cache
def preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.yaml")))


def preset_text(name: str) -> str:
    """A preset's YAML file, comments included."""
    key = name.strip().lower().replace("_", "-")
    if key not in preset_names():
        raise SpecError(f"unknown preset '{name}'; {suggest(key, preset_names())}")
    return (_PRESETS / f"{key}.yaml").read_text("utf-8")


@cache
def _preset(name: str) -> Spec:
    return Spec().updated(_parse(preset_text(name)))


def load_spec(source: StrPath | Mapping[str, Any] | Spec, overrides: Mapping[str, Any] | None = None) -> Spec:
    """A preset by name, a YAML file or a mapping of settings, with overrides. Keys that do nothing are refused."""
    if not isinstance(overrides, Mapping | None):
        raise SpecError(f"overrides are a mapping such as {{'accumulator.bits': 16}}, not a {type(overrides).__name__}")
    if isinstance(source, Spec):
        spec = source
    elif isinstance(source, Mapping):
        spec = _from_document(source, Spec().name)
    elif not isinstance(source, str | os.PathLike):
        raise SpecError(f"an accelerator is a preset's name, a YAML file or a mapping, not a {type(source).__name__}")
    elif _names_a_file(source):
        try:
            spec = _from_document(_parse(read_text(source, MAX_BYTES), Path(source).parent), Path(source).stem)
        except SpecError as error:
            raise SpecError(f"{source}: {error}") from error
    else:
        spec = _preset(str(source))
    return chosen(spec, overrides) if overrides else spec


def _names_a_file(source: StrPath) -> bool:
    if isinstance(source, os.PathLike):
        return True
    return source not in preset_names() and (os.path.isfile(source) or any(c in source for c in "./\\"))


def _from_document(document: Mapping[str, Any], default_name: str) -> Spec:
    sections = {"layers", *(key.partition(".")[0] for key in datapath_keys() if "." in key)}
    # A heading with nothing under it changes nothing.
    settings = {key: value for key, value in document.items() if value is not None or plain_key(key) not in sections}
    keys = {plain_key(key): key for key in settings}
    if "base" in keys and settings[keys["base"]] is None:
        raise SpecError("base is empty; name a preset, such as int8")
    base = _preset(str(settings.pop(keys["base"]))) if "base" in keys else Spec()
    _refuse_empty_entries(settings)
    is_copy = "base" not in keys and settings.get(keys.get("name", "")) in preset_names()
    return chosen(base.updated({"name": default_name}), settings, _preset(settings[keys["name"]]) if is_copy else base)


def _refuse_empty_entries(settings: Mapping[str, Any]) -> None:
    """An empty value removes an entry, and a preset has none. Whoever writes `defines: {FAST: }` means to define it."""
    of_the_pe = flatten({key: x for key, x in settings.items() if plain_key(key).partition(".")[0] == "pe"})
    for key, value in by_entry(of_the_pe).items():
        if value is None and split_entry(key)[1]:
            raise SpecError(f"{key} is empty; give it a value, such as 1, or leave it out")


def _parse(text: str, folder: Path = _PRESETS) -> Mapping[str, Any]:
    with parsing(SpecError):
        loader = _Loader(text)
        loader.folder = folder
        document = loader.get_single_data()
    if not isinstance(document, Mapping):
        raise SpecError("a spec is a list of `key: value` lines; `hwsim presets int8` prints one")
    return dict(_with_sources(document, lambda source: os.path.abspath(folder / os.path.expanduser(source))))


def parse_assignment(assignment: str) -> tuple[str, str | None]:
    """Split KEY=VALUE, as typed on a command line."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not (key and equals and value):
        raise SpecError(f"'{assignment}' is not KEY=VALUE, as in accumulator.bits=16")
    return key, None if value.lower() in ("null", "none", "~") else value


def spec_to_yaml(spec: Spec) -> str:
    return as_yaml(spec.to_dict())


def save_spec(spec: Spec, path: StrPath, document: Mapping[str, Any] | None = None) -> None:
    """Write a spec as YAML. `document` is a shorter form of the spec, to write in place of every key.

    Long arrays go into files beside it, named by their contents so that none replaces another spec's. Verilog sources
    within its folder get relative paths, so that the folder can be moved.
    """
    arrays: dict[str, str] = {}

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        if not is_packed(value):
            return value
        name = f"{Path(path).stem}-{hashlib.sha256(value.encode()).hexdigest()[:12]}.npy"
        arrays[name] = value
        return name

    def from_its_folder(source: str) -> str:
        folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
        return Path(source).relative_to(folder).as_posix() if Path(source).is_relative_to(folder) else source

    text = as_yaml(placed(_with_sources(document or spec.to_dict(), from_its_folder))).encode()
    if len(text) > MAX_BYTES:
        raise SpecError(f"this spec's file would pass the limit of {MAX_BYTES:,} bytes")
    with ExitStack() as stack:  # No file appears until all are written, and the spec comes last.
        stack.enter_context(replacing(path)).write_bytes(text)
        for name, packed in arrays.items():
            with open(stack.enter_context(replacing(Path(path).with_name(name))), "wb") as file:
                np.save(file, array_of(packed))
