"""Writing a spec as a base preset and what differs from it, for `size --out` and `identify --out`."""

import os
from contextlib import suppress
from dataclasses import replace

import yaml

from hwsim.engine.accelerator import Accelerator
from hwsim.errors import SpecError
from hwsim.formats.multipliers import is_findable
from hwsim.graph.checks import check_keys_act
from hwsim.graph.program import Program
from hwsim.io import StrPath
from hwsim.io.spelling import plain_key
from hwsim.io.text import read_text
from hwsim.spec import Spec, load_spec, preset_names
from hwsim.spec.keys import DOCUMENT_KEYS, Settings, flatten, nest
from hwsim.spec.reading import MAX_BYTES, save_spec
from hwsim.spec.yaml_text import Loader


def save_changes(chip: Accelerator, path: StrPath, hw: str | None, start: Spec, program: Program | None = None) -> None:
    """`start` is the spec before the changes, and `hw` its preset or file, if any. The file must run `program`.

    A short file's keys are refused where they do nothing, and a full listing's are not. So every key is listed if that
    is the only way to load the same spec.
    """
    with suppress(SpecError):
        document = _changes(chip.spec, _base_preset(hw, start))
        loaded = load_spec(document)
        if program is not None:
            check_keys_act(replace(program, spec=loaded))
        is_same = (loaded.to_dict(), loaded.layers) == (chip.spec.to_dict(), chip.spec.layers)
        if is_same and all(map(is_findable, chip.spec.multipliers)):
            return save_spec(chip.spec, path, document)
    chip.save(path)


def _base_preset(hw: str | None, start: Spec) -> str | None:
    """`base:` can only name a preset, so a file passes on its own base, or the preset that it is a copy of."""
    origin = hw or start.name
    if hw is not None and hw not in preset_names() and os.path.isfile(hw):
        keys = {plain_key(key): x for key, x in yaml.load(read_text(hw, MAX_BYTES), Loader).items()}
        origin = str(keys.get("base", keys.get("name")))
    return next((name for name in preset_names() if plain_key(name) == plain_key(origin)), None)


def _changes(spec: Spec, preset: str | None) -> Settings:
    base = Spec() if preset is None else load_spec(preset)
    wanted, whole, inherited = _keys(spec), spec.to_dict(), base.to_dict()
    rules = {pattern: rule for pattern, rule in whole["layers"].items() if rule != inherited["layers"].get(pattern)}
    changed = {"name", *(_differing(base, wanted) - set(DOCUMENT_KEYS))}

    def document() -> Settings:
        settings = nest({key: x for key, x in wanted.items() if key in changed})
        heading = {key: settings.pop(key) for key in DOCUMENT_KEYS if key in settings}
        formats = {"formats": whole["formats"]} if "formats" in whole else {}
        return heading | formats | settings | ({"layers": rules} if rules else {})

    # One key can reset others, as a register's format resets its overflow mode, and then those must be stated too.
    while reset := _differing(base.updated(document()), wanted) - changed:
        changed |= reset
    return ({} if preset is None else {"base": preset}) | document()


def _differing(spec: Spec, wanted: Settings) -> set[str]:
    return {key for key, x in _keys(spec).items() if x != wanted[key]}


def _keys(spec: Spec) -> Settings:
    """Every dotted key, with its value as a file has it."""
    sections = {key: x for key, x in spec.to_dict().items() if key not in ("formats", "layers")}
    return spec.flat() | flatten(sections, DOCUMENT_KEYS)
