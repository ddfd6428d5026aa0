"""The section that names a user's own PE, and what such a PE cannot go with."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, PlainSerializer, PlainValidator, model_validator

from hwsim.arith.modes import Overflow
from hwsim.errors import suggest
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format
from hwsim.pe.circuit import MAX_LATENCY, Adder, Circuit, circuit_of, pipeline_depth
from hwsim.pe.netlist import ROLES, Netlist, netlist_of
from hwsim.pe.python import PythonPe, get_pe
from hwsim.pe.verilog import synthesize
from hwsim.spec.base import Section, Whole, between

if TYPE_CHECKING:
    from hwsim.spec.model import Spec
    from hwsim.spec.sections import LayerSettings, Operands

MAX_BLOCK = 256
PATH_KEYS = ("pe.verilog", "pe.include_dirs")
MAP_KEYS = ("pe.ports", "pe.parameters", "pe.defines", "pe.ties")
RECIPE_KEYS = (*PATH_KEYS, "pe.top", *MAP_KEYS)
_IDENTIFIER = re.compile(r"[A-Za-z_][\w$]*", re.ASCII)
_LITERAL = re.compile(r"\d*'s?([bodh])(\w+)", re.IGNORECASE)
_BUILT_IN_STAGES = {
    **dict.fromkeys(("product.multiplier", "product.format", "product.bits", "tree.format"), None),
    **dict.fromkeys(
        ("partial.format", "partial.bits", "fused.alignment_bits", "sparsity.pattern", "sparsity.skip"), None
    ),
    "product.drop_bits": 0,
    "array.compute": "digital",
}


def _identifier(name: object) -> str:
    if not _IDENTIFIER.fullmatch(text := str(name).strip()):
        raise ValueError(f"'{name}' is no Verilog identifier")
    return text


def _expression(value: object) -> str:
    if isinstance(value, Mapping | list) or not str(value).isprintable() or str(value).endswith("\\"):
        raise ValueError("a value is one line of Verilog")
    return str(int(value) if isinstance(value, bool) else value)


def _constant(value: object) -> int:
    """A number as Python or Verilog writes it."""
    try:
        if found := _LITERAL.fullmatch(text := str(int(value) if isinstance(value, bool) else value).strip()):
            return int(found[2], {"b": 2, "o": 8, "d": 10, "h": 16}[found[1].lower()])
        return int(text, 10 if text.isdecimal() else 0)
    except ValueError:
        raise ValueError(f"a tie is a whole number such as 5, 0x5 or 3'b101, not '{value}'") from None


def entries(given: Any) -> dict[str, Any]:
    """A map as a mapping, as its own text, or as typed on a command line: a=x,b=w. A list of names maps each to 1."""
    if isinstance(given, str) and given.startswith("{"):
        given = json.loads(given)
    if isinstance(given, str | list | tuple):
        parts = (str(part).partition("=") for part in (given.split(",") if isinstance(given, str) else given))
        return {name.strip(): value.strip() if equals else 1 for name, equals, value in parts}
    if not isinstance(given, Mapping | None):
        raise ValueError("takes names with their values")
    return {str(name): value for name, value in (given or {}).items()}


class SomeEntries(dict[str, Any]):
    """Changes to single entries of a map, such as pe.parameters.WIDTH, which keep its other entries."""


def split_entry(key: str) -> tuple[str, str]:
    """'pe.parameters.W' gives the map's key and 'W', whose case matters. Any other key is followed by ''."""
    found = re.fullmatch(rf"(.*(?:{'|'.join(MAP_KEYS)}))\.([^.]+)", key.strip(), re.IGNORECASE)
    return (found[1], found[2]) if found else (key, "")


def with_pe_changes(before: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Add what the changes imply: a PE in one language replaces one in the other, and new sources are read anew."""
    implied: dict[str, Any] = {}
    if given.get("pe.model") is not None or given.get("pe.verilog", True) is None:
        implied |= dict.fromkeys((*RECIPE_KEYS, "pe.latency"))
    if given.get("pe.verilog") is not None:
        implied |= dict.fromkeys(("pe.model", "pe.netlist"))
    changes = {key: None for key in implied if before.get(key) is not None} | dict(given)
    for key in MAP_KEYS:
        if isinstance(given.get(key), SomeEntries) and key in before:
            changes[key] = (SomeEntries if isinstance(before[key], SomeEntries) else dict)(
                entries(before[key]) | given[key]
            )
    return changes


def as_stored(settings: Mapping[str, Any], prefix: str, with_netlist: bool) -> dict[str, Any]:
    """The settings as a file has them. The PE's keys start with `prefix`."""
    stored = {key: x for key, x in settings.items() if with_netlist or key != f"{prefix}netlist"}
    for key in (prefix + name for name in Pe.model_fields if stored.get(prefix + name) is not None):
        if f"pe.{key.removeprefix(prefix)}" in (*PATH_KEYS, *MAP_KEYS):
            stored[key] = json.loads(stored[key]) if isinstance(stored[key], str) else stored[key]
        elif isinstance(stored[key], str):
            stored[key] = str(stored[key])
    return stored


def _map_of(value_of: Callable[[Any], Any]) -> PlainValidator:
    """Maps and lists are held as JSON text, which keeps a spec and its rules hashable."""

    def text(given: Any) -> str | None:
        found = {_identifier(name): value_of(value) for name, value in entries(given).items() if value is not None}
        return json.dumps(found, sort_keys=True) if found else None

    return PlainValidator(text)


def _paths(given: Any) -> str | None:
    if isinstance(given, str):
        given = json.loads(given) if given.startswith('["') else [part.strip() for part in given.split(",")]
    paths = [given] if isinstance(given, os.PathLike) else given or []
    if not isinstance(paths, list | tuple) or not all(isinstance(x, str | os.PathLike) and x for x in paths):
        raise ValueError("takes a path, or a list of them")
    return json.dumps([os.path.abspath(os.path.expanduser(path)) for path in paths]) if paths else None


_AS_TEXT = PlainSerializer(lambda x: x and str(x))
Paths = Annotated[str | None, PlainValidator(_paths), _AS_TEXT]


class Pe(Section):
    model: Annotated[PythonPe | None, PlainValidator(lambda x: None if x is None else get_pe(x)), _AS_TEXT] = None
    verilog: Paths = None
    top: Annotated[str, AfterValidator(_identifier)] | None = None
    ports: Annotated[str | None, _map_of(_identifier), _AS_TEXT] = None
    parameters: Annotated[str | None, _map_of(_expression), _AS_TEXT] = None
    defines: Annotated[str | None, _map_of(_expression), _AS_TEXT] = None
    include_dirs: Paths = None
    ties: Annotated[str | None, _map_of(_constant), _AS_TEXT] = None
    latency: Annotated[Whole, between(0, MAX_LATENCY)] | None = None
    products_per_cycle: Annotated[float, between(1 / 4096, 4096)] = 1.0
    netlist: Annotated[Netlist | None, PlainValidator(lambda x: x and netlist_of(str(x))), _AS_TEXT] = None
    """Synthesized from the keys above, unless it was made from just those already."""

    @model_validator(mode="after")
    def _synthesize(self) -> Self:
        if self.verilog is None:
            vars(self)["netlist"] = None
            return self
        if self.model is not None:
            raise ValueError("a PE is either pe.model or pe.verilog")
        ports = entries(self.ports)
        if unknown := [role for role in ports if role not in ROLES]:
            raise ValueError(f"pe.ports has no role '{unknown[0]}'; {suggest(unknown[0], ROLES)}")
        if self.top is None or not {"a", "b", "out"} <= ports.keys():
            raise ValueError("pe.verilog needs pe.top, and pe.ports with the module's names for a, b and out")
        if len(set(ports.values())) < len(ports):
            raise ValueError("pe.ports gives one port two roles")
        recipe = {key[3:]: json.loads(getattr(self, key[3:]) or "[]") for key in PATH_KEYS} | {"top": self.top}
        recipe |= {key[3:]: entries(getattr(self, key[3:])) for key in MAP_KEYS}
        if self.netlist is None or self.netlist.recipe != recipe:
            vars(self)["netlist"] = synthesize(recipe)
        return self

    @property
    def name(self) -> str | None:
        """None for the built-in PE."""
        return self.top if self.verilog else self.model

    @property
    def keeps_its_sum(self) -> bool:
        return self.netlist is not None and pipeline_depth(self.netlist) is None

    @property
    def cycles_to_output(self) -> int:
        return int(self.keeps_its_sum) if self.latency is None else self.latency

    @property
    def takes_start(self) -> bool:
        return not self.keeps_its_sum or "acc" in entries(self.ports)


def scale_format(port: "Operands") -> Format | None:
    """Of the scales that change along k, which a PE gets as codes."""
    if isinstance(fmt := port.number_format, BlockFormat):
        return fmt.scale
    return get_format("fp32") if port.block_size else None


def circuit(spec: "LayerSettings") -> Circuit:
    assert spec.pe.netlist is not None
    is_signed = min(spec.inputs.number_format.min_value, spec.weights.number_format.min_value) < 0
    adder = Adder(spec.accumulator.bits, is_signed, spec.accumulator.overflow is Overflow.WRAP)
    return circuit_of(spec.pe.netlist, spec.pe.cycles_to_output, adder)


def pe_refusals(spec: "Spec") -> Iterator[str]:
    """The first one counts; later checks rely on the earlier ones."""
    name, size = f"the PE {spec.pe.name}", spec.tree.size
    for key, off in _BUILT_IN_STAGES.items():
        section, _, field = key.partition(".")
        if getattr(getattr(spec, section), field) != off:
            yield f"{name} is the whole datapath, so {key} must be {'null' if off is None else off}"
    if spec.accumulator.bits > 64 or spec.accumulator.format == "exact":
        yield f"{name} needs an accumulator of a stated width or format, of at most 64 bits"
    if spec.accumulator.overflow is Overflow.ERROR:
        yield f"overflows inside {name} cannot be seen, so accumulator.overflow cannot be error"
    if spec.zero_points == "subtract":
        yield f"{name} takes codes, so zero_points must be fold or unsupported, not subtract"
    if spec.sums_at_random:
        yield f"{name} does its own rounding, so accumulator.rounding cannot be stochastic"
    if size > MAX_BLOCK:
        yield f"tree.size: {name} can take at most {MAX_BLOCK} products at a time"
    blocks = [port.block_size for port in (spec.inputs, spec.weights) if port.block_size]
    if any(block % size for block in blocks):
        yield f"tree.size: {name} gets one scale a step, so {size} must divide the blocks of {blocks[0]}"
    if spec.pe.model is None:
        yield from _of_a_module(spec)
    elif spec.pe.model.takes_scales != bool(blocks):
        yield f"{name} must take (acc, a, b{', a_scale, b_scale' * bool(blocks)}), " + (
            "since scales change along k" if blocks else "since no scale changes along k with these formats"
        )


def _of_a_module(spec: "Spec") -> Iterator[str]:
    pe, netlist, size = spec.pe, spec.pe.netlist, spec.tree.size
    assert netlist is not None
    ports, widths, depth = entries(pe.ports), netlist.widths | {"out": len(netlist.out)}, pipeline_depth(netlist)
    wanted: dict[str, tuple[int, str]] = {}
    for role, side, port in (("a", "inputs", spec.inputs), ("b", "weights", spec.weights)):
        wanted[role] = size * port.number_format.bits, f"tree.size {size} with {side}.format {port.format}"
        if (fmt := scale_format(port)) is not None:
            wanted[f"{role}_scale"] = fmt.bits, f"the {side}' {fmt} scale"
        if (fmt is None) == (f"{role}_scale" in widths):
            yield f"pe.ports needs the role {role}_scale just if the {side}' scales change along k"
    is_multiplier = depth is not None and "acc" not in widths
    wanted |= dict.fromkeys(
        widths.keys() & {"acc", "out"}, (spec.accumulator.bits, f"the {spec.accumulator_name} accumulator")
    )
    if is_multiplier:
        formats, point = (spec.inputs.number_format, spec.weights.number_format), spec.fraction_bits
        is_plain = all(isinstance(fmt, IntegerFormat) for fmt in formats) and size == 1 and len(wanted) == 3
        if not is_plain or spec.accumulator.format or point.accumulator != point.exact_product:
            yield (
                f"without the role acc, {pe.top} is a multiplier, which takes two integers and keeps the product's "
                "last place; for anything else, let the module add to acc"
            )
        wanted["out"] = max(widths["a"] + widths["b"], widths["out"]), "without the role acc it is a product, which"
    for role, (bits, what) in wanted.items():
        if widths[role] != bits:
            yield f"{netlist.places.get(role, '')}{ports.get(role)} has {widths[role]} bits, and {what} needs {bits}"
    if depth is not None and "load" in widths:
        yield f"{pe.top} keeps no sum, so it has no use for the role load; tie that port in pe.ties"
    if depth is not None and (pe.cycles_to_output < depth or (pe.latency and not netlist.next_state)):
        yield f"{netlist.places.get('out', '')}{ports['out']} takes {depth} cycles to settle; set pe.latency to {depth}"
    if depth is None and "acc" in widths and "load" not in widths:
        yield f"{netlist.places.get('out', '')}{pe.top} keeps its own sum, so with the role acc it needs the role load"
    if depth is None and pe.latency == 0:
        yield f"{pe.top} keeps its own sum, so pe.latency is at least 1"
    circuit(spec)  # It raises if the sums would depend on each other.
