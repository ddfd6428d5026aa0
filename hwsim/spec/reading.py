"""Specs as YAML: presets, users' files, and KEY=VALUE settings."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

from hwsim.errors import SpecError, first_line, suggest
from hwsim.files import StrPath, read_text, replacing
from hwsim.spec.analog import ARRAY_KEYS
from hwsim.spec.arrays import FILE_NAME, array_of, is_packed
from hwsim.spec.keys import datapath_keys
from hwsim.spec.model import Spec

MAX_BYTES = 256_000
MAX_DEPTH = 16
_PRESETS = Path(__file__).parent / "presets"
_TABLE_NAMES = {"multiplier", *(key.rpartition(".")[2] for key in ARRAY_KEYS)}


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and leaves numbers as text: YAML 1.1 would read 016 as 14 and 1e-3 as a name."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    depth = 0
    folder = Path()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise SpecError(f"settings are nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError(f"line {key.start_mark.line + 1}: a key must be a name")
            if key.value in seen:
                raise SpecError(f"line {key.start_mark.line + 1}: '{key.value}' is set twice")
            seen.add(key.value)
            names_a_table = key.value.lower().rpartition(".")[2] in _TABLE_NAMES
            if names_a_table and isinstance(value, yaml.ScalarNode) and FILE_NAME.fullmatch(value.value):
                # It lies beside the file that names it.
                value.value = os.path.abspath(self.folder / os.path.expanduser(value.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|none|)$", re.I), [*"~nN", ""])


@cache
def preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.yaml")))


def preset_text(name: str) -> str:
    """A preset's YAML file, comments included."""
    key = name.strip().lower().replace("_", "-")
    if key not in preset_names():
        raise SpecError(f"unknown preset '{name}'; {suggest(key, preset_names())}")
    return read_text(_PRESETS / f"{key}.yaml", MAX_BYTES)


@cache
def _preset(name: str) -> Spec:
    return Spec().updated(_parse(preset_text(name)))


def load_spec(source: StrPath | Mapping[str, Any] | Spec, overrides: Mapping[str, Any] | None = None) -> Spec:
    """A preset by name, a YAML file or a mapping of settings, with overrides applied."""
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
    return spec.updated(overrides) if overrides else spec


def _names_a_file(source: StrPath) -> bool:
    if isinstance(source, os.PathLike):
        return True
    return source not in preset_names() and (os.path.isfile(source) or any(c in source for c in "./\\"))


def _from_document(document: Mapping[str, Any], default_name: str) -> Spec:
    sections = {"layers", *(key.partition(".")[0] for key in datapath_keys() if "." in key)}
    # A heading with nothing under it changes nothing.
    settings = {key: value for key, value in document.items() if value is not None or str(key).lower() not in sections}
    keys = {str(key).strip().lower(): key for key in settings}
    base = _preset(str(settings.pop(keys["base"]))) if "base" in keys else Spec()
    return base.updated({"name": default_name}).updated(settings)


def _parse(text: str, folder: Path = _PRESETS) -> Mapping[str, Any]:
    try:
        loader = _Loader(text.replace("\xa0", " "))
        loader.folder = folder
        document = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, f"{error.problem}"
        if "alias" in f"{error.context} {problem}":
            problem += "; put a pattern that starts with * in quotes"
        elif "'\\t'" in problem:
            problem = "YAML takes spaces, not tabs"
        raise SpecError(f"line {mark.line + 1 if mark else 1}: {problem}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # A tag such as !!int can raise any.
        raise SpecError(f"not valid YAML: {first_line(error)}") from error
    if not isinstance(document, Mapping):
        raise SpecError("a spec is a list of `key: value` lines; `hwsim presets int8` prints one")
    return document


def parse_assignment(assignment: str) -> tuple[str, str | None]:
    """Split KEY=VALUE, as typed on a command line."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not (key and equals and value):
        raise SpecError(f"'{assignment}' is not KEY=VALUE, as in accumulator.bits=16")
    return key, None if value.lower() in ("null", "none", "~") else value


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> Any:
        is_flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)


_Dumper.add_representer(list, _Dumper.represent_list)


def _as_yaml(document: Mapping[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def spec_to_yaml(spec: Spec) -> str:
    return _as_yaml(spec.to_dict())


def save_spec(spec: Spec, path: StrPath) -> None:
    """Long arrays go into files beside it, named by their contents so that none replaces another spec's."""

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        if not is_packed(value):
            return value
        name = f"{Path(path).stem}-{hashlib.sha256(value.encode()).hexdigest()[:12]}.npy"
        with replacing(Path(path).with_name(name)) as scratch, open(scratch, "wb") as file:
            np.save(file, array_of(value))
        return name

    text = _as_yaml(placed(spec.to_dict()))
    if len(text.encode()) > MAX_BYTES:
        raise SpecError(f"this spec's file would pass the limit of {MAX_BYTES:,} bytes")
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
