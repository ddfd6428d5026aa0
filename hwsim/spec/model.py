"""A whole spec: a datapath, its description, and the overrides for single layers."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

from pydantic import ValidationError, model_validator

from hwsim.errors import FormatError, SpecError
from hwsim.formats import Format
from hwsim.formats.definitions import read_definitions, write_definitions
from hwsim.formats.registry import key_of
from hwsim.spec.formats import BoundName, FormatName, with_used
from hwsim.spec.keys import DOCUMENT_KEYS, Settings, datapath_keys, flatten, nest
from hwsim.spec.rules import LayerRule, apply_layer_changes
from hwsim.spec.sections import BiasPosition, Dataflow, Datapath, Section, ZeroPoints

VERSION = 1
# Together with 33-bit operands and any K, this keeps every sum inside the widest kernel's 128 bits.
MAX_GUARD_BITS = 24


class FractionBits(NamedTuple):
    """Where the binary point lies at each stage. A negative count means that low bits were dropped."""

    exact_product: int
    product: int
    partial: int
    accumulator: int
    bias: int


class Spec(Datapath):
    version: int = VERSION
    name: str = "custom"
    description: str = ""
    evidence: str = ""
    layers: tuple[LayerRule, ...] = ()
    formats: tuple[FormatName, ...] = ()
    """Those that it defines, and the plug-ins that it uses."""

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        for section in ("inputs", "weights", "outputs"):
            if self.zero_points is ZeroPoints.UNSUPPORTED and not getattr(self, section).symmetric:
                raise ValueError(f"zero_points: unsupported needs {section}.symmetric: true")
        points = self.fraction_bits
        for level, before in (("partial", points.product), ("accumulator", points.partial)):
            low, high = points.exact_product - 62, min(before, points.exact_product) + MAX_GUARD_BITS
            if not low <= getattr(points, level) <= high:
                raise ValueError(f"{level}.fraction_bits must be from {low} to {high} with these operands")
        return self

    @property
    def fraction_bits(self) -> FractionBits:
        exact = self.inputs.number_format.fraction_bits + self.weights.number_format.fraction_bits
        product = exact - self.product.drop_bits
        partial = product if self.partial.fraction_bits is None else self.partial.fraction_bits
        accumulator = partial if self.accumulator.fraction_bits is None else self.accumulator.fraction_bits
        after_readout = self.requantize.readout_shift if self.bias.position is BiasPosition.OUTPUT else 0
        return FractionBits(exact, product, partial, accumulator, accumulator - after_readout)

    @property
    def partial_terms(self) -> int | None:
        """The products in one partial sum; None if it runs over all of k, or if there is no partial sum."""
        if self.partial.bits is None or self.partial.terms is not None:
            return self.partial.terms
        return None if self.array.dataflow is Dataflow.OUTPUT_STATIONARY else self.array.rows

    @property
    def scope(self) -> dict[str, Format]:
        """Its own formats by lower-case name, for `get_format`."""
        return {key_of(name): name.meaning for name in self.formats}

    def to_dict(self, without_code: bool = False) -> Settings:
        """Every setting, in the layout of a spec file. With `without_code`, no format needs its plug-in."""
        settings = self.model_dump(mode="json", exclude={"layers", "formats"})
        heading = {key: settings.pop(key) for key in DOCUMENT_KEYS}
        if definitions := write_definitions(self.scope.values(), without_code):
            heading["formats"] = definitions
        return heading | settings | {"layers": {rule.pattern: dict(rule.settings) for rule in self.layers}}

    def updated(self, changes: Mapping[Any, Any]) -> "Spec":
        """A copy with settings changed. Keys are dotted or nested; layers.PATTERN.KEY adds a layer rule."""
        own, rules = apply_layer_changes(self.layers, changes)
        scope = self.scope
        for key in [key for key in own if str(key).strip().lower() == "formats"]:
            try:
                scope = read_definitions(own.pop(key) or {}, scope)
            except FormatError as error:
                raise SpecError(str(error)) from error
        given, before = flatten(own, DOCUMENT_KEYS), self.flat()
        settings = before | given
        if str(settings["version"]) != str(VERSION):
            raise SpecError(f"this hwsim reads specs of version {VERSION}, not {settings['version']}")
        plain = _validated(settings, scope)
        for level in ("product", "partial"):
            if f"{level}.overflow" in given and f"{level}.bits" not in given and getattr(plain, level).bits is None:
                raise SpecError(f"{level}.overflow does nothing until {level}.bits is set")
        checked, after = list(_checked_rules(rules, settings, scope)), plain.flat()
        layers = tuple(rule for rule, _ in checked)
        scope = with_used(
            scope, (name for spec in (plain, *(applied for _, applied in checked)) for name in spec._names)
        )
        formats = tuple(map(BoundName, scope.values()))
        is_same = (
            layers == self.layers
            and plain._names == self._names
            and all(after[key] == before[key] for key in datapath_keys())
        )
        # What was said of one datapath does not hold for another.
        outdated = {} if is_same else {key: "" for key in ("description", "evidence") if key not in given}
        return plain.model_copy(update={"layers": layers, "formats": formats, **outdated})

    @property
    def _names(self) -> list[BoundName]:
        sections = (section for section in vars(self).values() if isinstance(section, Section))
        return [value for section in sections for value in vars(section).values() if isinstance(value, BoundName)]

    def flat(self) -> Settings:
        """Every setting but the layer rules and the formats' definitions, by dotted key."""
        return flatten(self.model_dump(mode="json", exclude={"layers", "formats"}), DOCUMENT_KEYS)

    def for_layer(self, name: str, kind: str) -> "Spec":
        """The spec that one layer runs on. A product of two activations has `inputs.format` on both sides."""
        settings = tuple(item for rule in self.layers if rule.matches(name, kind) for item in rule.settings)
        try:
            return _resolved(self, settings, kind == "matmul")
        except SpecError as error:
            raise SpecError(f"layer {name}: {error}") from error


@lru_cache(maxsize=256)
def _resolved(spec: Spec, settings: tuple[tuple[str, Any], ...], two_activations: bool) -> Spec:
    plain = spec.model_copy(update={"layers": ()}).updated(dict(settings))
    return plain.updated({"weights.format": plain.inputs.format}) if two_activations else plain


def _checked_rules(
    rules: dict[str, Settings], settings: Settings, scope: dict[str, Format]
) -> Iterator[tuple[LayerRule, Spec]]:
    """A rule must make sense on the whole spec, or on top of the rules before it."""
    earlier = settings
    for pattern, rule in rules.items():
        try:
            try:
                applied = _validated(settings | rule, scope)
            except SpecError:
                applied = _validated(earlier | rule, scope)
        except SpecError as error:
            raise SpecError(f"layers.{pattern}: {error}") from error
        earlier = earlier | rule
        yield LayerRule(pattern, tuple((key, applied.flat()[key]) for key in rule)), applied


def _validated(settings: Settings, scope: dict[str, Format]) -> Spec:
    for key in ("name", "description", "evidence"):
        settings = settings | {key: "" if settings[key] is None else str(settings[key])}
    try:
        return Spec.model_validate(nest(settings), context=scope)
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error":
            expected = reason.replace("Input should", "must").partition(",")[0]
            reason = f"{expected}, not {'empty' if problem['input'] is None else repr(problem['input'])}"
        raise SpecError(f"{key}: {reason}" if key else reason) from None
