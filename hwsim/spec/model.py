"""A whole spec: a datapath, its description, and the overrides for single layers."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Self

from pydantic import Field, ValidationError, ValidationInfo, model_validator

from hwsim.arith.modes import Rounding
from hwsim.errors import FormatError, SpecError
from hwsim.formats import Format
from hwsim.formats.definitions import read_definitions, write_definitions
from hwsim.formats.multipliers import Multiplier, knows_formats
from hwsim.formats.registry import key_of
from hwsim.io.spelling import as_whole, plain_key
from hwsim.pe.netlist import Netlist, netlist_of
from hwsim.spec import analog, stages
from hwsim.spec.arrays import array_of, spelled_out
from hwsim.spec.base import BoundName, FormatName, MultiplierName, Scope, Section, Whole, with_used, worded
from hwsim.spec.fault_sites import fault_refusals
from hwsim.spec.faults import Fault, FaultList, Site
from hwsim.spec.keys import (
    DOCUMENT_KEYS,
    REGISTERS,
    Settings,
    as_saved,
    check_widths,
    datapath_keys,
    flatten,
    merged,
    nest,
    overlaid,
)
from hwsim.spec.pe import NetlistText, pe_refusals
from hwsim.spec.pe_keys import MAP_KEYS, RECIPE_KEYS, as_in_a_rule, as_stored
from hwsim.spec.refusals import refusals
from hwsim.spec.rules import LayerRule, UserChoice, apply_layer_changes
from hwsim.spec.sections import EXACT, Dataflow, LayerSettings
from hwsim.spec.slicing import Slicing, slicing_of

VERSION = 1
_BESIDE_THE_KEYS = {"layers", "formats", "multipliers", "netlists", "tapped"}


class Spec(LayerSettings):
    version: Whole = VERSION
    name: str = "custom"
    description: str = ""
    evidence: str = ""
    layers: tuple[LayerRule, ...] = ()
    formats: tuple[FormatName, ...] = ()
    """The formats that the spec defines, and the plug-in formats that it uses."""
    multipliers: tuple[MultiplierName, ...] = ()
    netlists: tuple[NetlistText, ...] = ()
    """Those of its Verilog PEs, so that it and its layers need their sources only once."""
    tapped: NetlistText | None = Field(default=None, exclude=True)
    """This is no key. It is the PE's netlist with inputs that force the nets that have faults."""

    @model_validator(mode="after")
    def _check_across_sections(self, info: ValidationInfo) -> Self:
        for stage in REGISTERS:
            if (level := getattr(self, stage)).format is not None:
                bits = stages.exact_width(self)[0] if level.format == EXACT else level.format.meaning.bits
                vars(self)[stage] = level.model_copy(update={"bits": bits})
        for reason in chain(pe_refusals(self) if self.pe.name else (), refusals(self)):
            raise ValueError(reason)
        if self.is_analog and (self.has_array_faults or self.protection.dead):
            raise ValueError(
                "faults and protection are for digital arrays; an analog one has cells.stuck_low and cells.faults"
            )
        if self.pe.verilog and (nets := sorted({fault.net for fault in self.fault_list if fault.net})):
            vars(self)["tapped"] = self.pe.synthesized(info.context or Scope(), nets)
        for reason in fault_refusals(self):
            raise ValueError(reason)
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the spec without its cached properties, which the update may outdate."""
        copy = super().model_copy(update=update, deep=deep)
        for derived in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[derived]
        return copy

    @cached_property
    def choices(self) -> tuple[UserChoice, ...]:
        """What the user set, which `load_spec` records. It is no part of the hardware, so a copy has none."""
        return ()

    @cached_property
    def is_integer(self) -> bool:
        """Whether it runs as integer arithmetic. Otherwise its stages are defined on real numbers."""
        return stages.is_integer(self)

    @property
    def is_analog(self) -> bool:
        return self.array.compute is analog.Compute.ANALOG

    @property
    def rounds_at_random(self) -> bool:
        return self.sums_at_random or self.requantize.rounding is Rounding.STOCHASTIC

    @property
    def sums_at_random(self) -> bool:
        return Rounding.STOCHASTIC in (self.partial.rounding, self.accumulator.rounding)

    @property
    def draws_on_each_read(self) -> bool:
        """Whether each ADC conversion takes a random number."""
        reads = self.reads
        is_noisy = array_of(reads.noise).any() or reads.adc_noise or reads.cell_noise or self.adc.table is not None
        return self.is_analog and self.macro.effects and bool(is_noisy)

    @property
    def fault_list(self) -> tuple[Fault, ...]:
        return () if self.faults is None else self.faults.each

    @property
    def has_array_faults(self) -> bool:
        """Whether a product may differ from the sound datapath's. Faults in the KV memory act before any."""
        return self.protection.bypass is not None or any(x.site is not Site.KV_MEMORY for x in self.fault_list)

    @property
    def has_faults_by_sample(self) -> bool:
        """Whether a fault's effect depends on where a sample lies in its batch, or is drawn for each sample."""
        is_stationary = self.array.dataflow is Dataflow.WEIGHT_STATIONARY
        faults = [x for x in self.fault_list if x.site not in (Site.WEIGHT_MEMORY, Site.KV_MEMORY)]
        return any(x.site.is_memory or x.kind == "flip" or not is_stationary for x in faults)

    @property
    def draws_faults(self) -> bool:
        """Whether each sample has random faults of its own."""
        return any(x.rate is not None and x.site is not Site.WEIGHT_MEMORY for x in self.fault_list)

    @cached_property
    def without_faults(self) -> "Spec":
        """The sound hardware, in its rules too. Dead columns stay out of use."""
        keys = ("faults", "protection.bypass")
        rules = tuple(x._replace(settings=tuple(y for y in x.settings if y[0] not in keys)) for x in self.layers)
        if rules == self.layers and not self.faults and not self.protection.bypass:
            return self
        protection = self.protection.model_copy(update={"bypass": None})
        return self.model_copy(update={"faults": None, "protection": protection, "tapped": None, "layers": rules})

    def with_faults(self, faults: Iterable[Fault]) -> "Spec":
        """A copy with these faults in place of its own. They must be known to suit it."""
        return self.model_copy(update={"faults": FaultList(each) if (each := tuple(faults)) else None})

    @cached_property
    def slicing(self) -> Slicing:
        """How an analog array cuts its operands into digits."""
        return slicing_of(self)

    @cached_property
    def fraction_bits(self) -> stages.FractionBits:
        return stages.fraction_bits(self)

    @cached_property
    def registers(self) -> stages.Registers:
        return stages.registers(self)

    @property
    def accumulator_name(self) -> str:
        """The accumulator as reports name it, such as fp32, 32-bit or exact 66-bit."""
        level = self.accumulator
        if level.format is not None:
            return f"exact {level.bits}-bit" if level.format == EXACT else str(level.format)
        is_whole = stages.has_integer_operands(self) or not self.fraction_bits.accumulator
        is_plain = is_whole and self.is_integer and level.fraction_bits is None
        return f"{level.bits}-bit" if is_plain else f"{level.bits}-bit ({self.fraction_bits.accumulator} fraction bits)"

    @property
    def partial_terms(self) -> int | None:
        """The products in one partial sum; None if it runs over all of k or of a block, or if there is none."""
        if self.partial.bits is None or self.partial.terms is not None:
            return self.partial.terms
        return None if self.array.dataflow is Dataflow.OUTPUT_STATIONARY or stages.has_blocks(self) else self.array.rows

    @property
    def scope(self) -> dict[str, Format]:
        """Its own formats by lower-case name, for `get_format`."""
        return {key_of(name): name.meaning for name in self.formats}

    def to_dict(self, without_code: bool = False) -> Settings:
        """Every setting, in the layout of a spec file. With `without_code`, no format or Verilog needs its file."""
        settings = self._dumped()
        heading = {key: settings.pop(key) for key in DOCUMENT_KEYS}
        for stage in REGISTERS:
            if settings[stage]["format"] is not None:  # Its width follows, and would contradict an edited format.
                settings[stage]["bits"] = None
        for name in analog.SECTIONS:
            settings[name] = _spelled_out(settings[name])
            if not self.is_analog and getattr(self, name) == getattr(_DEFAULTS, name):
                del settings[name]
        settings["faults"], settings["protection"] = (
            spelled_out(settings["faults"]),
            _spelled_out(settings["protection"]),
        )
        for name in ("faults", "protection", "memory"):
            if getattr(self, name) == getattr(_DEFAULTS, name):
                del settings[name]
        if definitions := write_definitions(self.scope.values(), without_code):
            heading["formats"] = definitions
        settings["pe"] = as_stored(settings["pe"], "pe.")
        if self.pe == _DEFAULTS.pe:
            del settings["pe"]
        if without_code and self.netlists:
            settings["netlists"] = list(map(str, self.netlists))
        rules = {rule.pattern: _spelled_out(as_stored(dict(rule.settings))) for rule in self.layers}
        return heading | settings | {"layers": rules}

    def updated(self, changes: Mapping[Any, Any]) -> "Spec":
        """A copy with settings changed. Keys are dotted or nested; layers.PATTERN.KEY adds a layer rule.

        Unlike `load_spec`, it takes keys that do nothing, as a search or a sweep must.
        """
        own, rules = apply_layer_changes(self.layers, changes)
        scope = Scope(self.scope, {str(multiplier): multiplier for multiplier in self.multipliers})
        for key in [key for key in own if plain_key(key) == "formats"]:
            try:
                scope = scope._replace(formats=read_definitions(own.pop(key) or {}, scope.formats))
            except FormatError as error:
                raise SpecError(str(error)) from error
        brought = own.pop("netlists", None)
        given, before = as_saved(flatten(own, DOCUMENT_KEYS), rules.values()), self.flat()
        if brought is not None:
            scope = scope._replace(netlists=_netlists_in(brought))
        elif not any(x.get("pe.verilog") for x in (given, *apply_layer_changes((), changes)[1].values())):
            scope = scope._replace(netlists=self.netlists)  # Sources that the changes name are read anew.
        settings = merged(before, given)
        if str(as_whole(settings["version"])) != str(VERSION):
            raise SpecError(f"this hwsim reads specs of version {VERSION}, not {settings['version']}")
        plain = _validated(settings, scope)
        check_widths(given, plain)
        checked, after = list(_checked_rules(rules, settings, scope)), plain.flat()
        layers = tuple(rule for rule, _ in checked)
        names = [name for spec in (plain, *(applied for _, applied in checked)) for name in spec._names]
        formats = tuple(map(BoundName, with_used(scope.formats, names).values()))
        multipliers = tuple({str(name): name for name in names if isinstance(name, Multiplier)}.values())
        is_same = (layers, plain._names) == (self.layers, self._names) and all(
            after[k] == before[k] for k in datapath_keys()
        )
        # What was said of one datapath does not hold for another.
        outdated = {} if is_same else {key: "" for key in ("description", "evidence") if key not in given}
        spec = plain.model_copy(update={"layers": layers, "formats": formats, "multipliers": multipliers, **outdated})
        # Rules that stack give a layer a netlist that none of them has alone.
        stacks = sum(any(key in RECIPE_KEYS for key, _ in rule.settings) for rule in layers) > 1
        used = [x for one in (plain, *(applied for _, applied in checked)) for x in (one.pe.netlist, one.tapped)]
        return spec.with_netlists([*used, *scope.netlists * stacks])

    def with_netlists(self, more: Iterable[Netlist | None]) -> "Spec":
        netlists = tuple(sorted({*self.netlists, *filter(None, more)}))
        return self if netlists == self.netlists else self.model_copy(update={"netlists": netlists})

    def under(self, rule: Mapping[str, Any]) -> "Spec":
        """A copy with a rule's settings for the whole spec, and no rules. The netlists that it has serve again."""
        return self.model_copy(update={"layers": ()}).updated({**rule, "netlists": self.netlists})

    @property
    def pe_names(self) -> list[str]:
        """The user's own PEs, in the spec and in its rules."""
        in_rules = (x for rule in self.layers for key, x in rule.settings if key in ("pe.model", "pe.top"))
        return [str(name) for name in (self.pe.name, *in_rules) if name]

    @property
    def _names(self) -> list[str]:
        sections = (part for name in LayerSettings.model_fields if isinstance(part := getattr(self, name), Section))
        return [x for section in sections for x in vars(section).values() if isinstance(x, BoundName | Multiplier)]

    def flat(self) -> Settings:
        """Every setting but the layer rules and the formats' definitions, by dotted key."""
        return dict(self._flat)

    @cached_property
    def _flat(self) -> Settings:
        settings: Settings = {}
        for name, value in self._dumped().items():
            settings |= {f"{name}.{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
        return settings | {"pe.model": self.pe.model}  # A bare name would lose its function.

    def _dumped(self) -> Settings:
        """Dump a copy, since pydantic walks the instance's dict, to which another thread may add a cached property."""
        return self.model_copy().model_dump(mode="json", exclude=_BESIDE_THE_KEYS)

    def for_layer(self, name: str, kind: str) -> "Spec":
        """The spec that one layer runs on. A product of two activations has `inputs.format` on both sides."""
        rules = tuple(rule for rule in self.layers if rule.matches(name, kind))
        try:
            spec = _resolved(self, rules, kind.startswith("matmul"))
            return spec if spec.faults is None else _with_own_faults(spec, _own_faults(spec, name, kind))
        except SpecError as error:
            raise SpecError(f"layer {name}: {error}") from error


_DEFAULTS = LayerSettings()


def _spelled_out(settings: Settings) -> Settings:
    return {key: spelled_out(value) for key, value in settings.items()}


@lru_cache(maxsize=256)
def _resolved(spec: Spec, rules: tuple[LayerRule, ...], two_activations: bool) -> Spec:
    before = spec.flat()
    changes: Settings = {}

    def operands(is_matmul: bool = False) -> tuple[str, str]:
        now = before | changes
        return now["inputs.format"], now["inputs.format" if is_matmul else "weights.format"]

    meant_for = operands()
    for rule in rules:
        changes = overlaid(changes, dict(rule.settings))
        if _states_its_arithmetic(rule):
            meant_for = operands(rule.pattern.startswith("kind:matmul"))
    changes.setdefault("array.compute", "digital" if two_activations else before["array.compute"])
    if two_activations:
        inputs = before | changes
        is_grouped = isinstance(inputs["inputs.granularity"], int)
        changes |= {
            f"weights.{key}": inputs[f"inputs.{key}"]
            for key in ("format", "flush_subnormals", "flush_to_positive", "headroom", "power_of_two")
        }
        if is_grouped or isinstance(inputs["weights.granularity"], int):
            changes["weights.granularity"] = inputs["inputs.granularity"] if is_grouped else "channel"
    now = before | changes
    for key in ("product.multiplier", "pe.model", "pe.verilog"):
        if now[key] and operands() != meant_for and not (key == "product.multiplier" and knows_formats(now[key])):
            raise SpecError(
                f"it multiplies {' by '.join(operands())}, but {now['pe.top' if key == 'pe.verilog' else key]} reads "
                f"codes of {' and '.join(meant_for)}; give {'kind:matmul' if two_activations else 'its rule'} a {key} "
                "of its own, or null"
            )
    return spec.under(changes)


def _own_faults(spec: Spec, layer: str, kind: str) -> tuple[Fault, ...]:
    """Those of the other layers are left out. A product of two activations reads no weights."""
    unread = (Site.KV_MEMORY, *[Site.WEIGHT_MEMORY] * kind.startswith("matmul"))
    return tuple(x for x in spec.fault_list if x.layer in (None, layer) and x.site not in unread)


_with_own_faults = lru_cache(maxsize=256)(Spec.with_faults)


def _states_its_arithmetic(rule: LayerRule) -> bool:
    """Whether it names a multiplier or a PE, or fits a module to the formats that it brings."""
    keys = {key for key, _ in rule.settings}
    has_formats = rule.pattern.startswith("kind:matmul") or keys & {"inputs.format", "weights.format"}
    return bool(keys & {"product.multiplier", "pe.model", "pe.verilog", *(RECIPE_KEYS if has_formats else ())})


def _netlists_in(given: object) -> tuple[Netlist, ...]:
    if not isinstance(given, list | tuple):
        raise SpecError("netlists is damaged; leave it out, and they are synthesized from pe.verilog")
    return tuple(x if isinstance(x, Netlist) else netlist_of(str(x)) for x in given)


def _checked_rules(rules: dict[str, Settings], settings: Settings, scope: Scope) -> Iterator[tuple[LayerRule, Spec]]:
    """A rule must make sense on the whole spec, or on top of the rules before it."""
    earlier = settings
    for pattern, rule in rules.items():
        try:
            try:
                applied = _validated(merged(settings, rule), scope)
            except SpecError:
                applied = _validated(merged(earlier, rule), scope)
        except SpecError as error:
            raise SpecError(f"layers.{pattern}: {error}") from error
        earlier = merged(earlier, rule)
        yield LayerRule(pattern, tuple(_as_applied(rule, applied))), applied


def _as_applied(rule: Settings, applied: Spec) -> Iterator[tuple[str, Any]]:
    settings = applied.flat()
    for key, value in rule.items():
        key = "accumulator.format" if key == "accumulator.bits" and key_of(value) == EXACT else key
        yield key, as_in_a_rule(value, settings[key]) if key in MAP_KEYS and value is not None else settings[key]


def _validated(settings: Settings, scope: Scope) -> Spec:
    for key in ("name", "description", "evidence"):
        settings = settings | {key: "" if settings[key] is None else str(settings[key])}
    try:
        return Spec.model_validate(nest(settings), context=scope)
    except ValidationError as error:
        key, reason = worded(error)
        is_named = not key or (key == "pe" and reason.startswith("pe."))
        raise SpecError(reason if is_named else f"{key}: {reason}") from None
