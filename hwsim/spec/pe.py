"""The section that names a user's own PE, and what such a PE cannot go with."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from hwsim.arith.modes import Overflow
from hwsim.errors import suggest
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format
from hwsim.pe.circuit import MAX_LATENCY, Adder, Circuit, circuit_of, pipeline_depth
from hwsim.pe.netlist import ROLES, Netlist, netlist_of
from hwsim.pe.python import PythonPe, get_pe
from hwsim.pe.verilog import synthesize
from hwsim.spec.base import Scope, Section, Whole, between
from hwsim.spec.pe_keys import MAP_KEYS, NEEDED_ROLES, PATH_KEYS, entries, paths

if TYPE_CHECKING:
    from hwsim.spec.model import Spec
    from hwsim.spec.sections import LayerSettings, Operands

MAX_BLOCK, _MAX_RATE = 256, 4096
_IDENTIFIER = re.compile(r"[A-Za-z_][\w$]*", re.ASCII)
_LITERAL = re.compile(r"\d*'s?([bodh])(\w+)", re.IGNORECASE)
_TRUTH = {"true": "1", "false": "0"}
_BUILT_IN_STAGES = {
    **dict.fromkeys(("product.multiplier", "product.format", "product.bits", "tree.format", "tree.order"), None),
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
    text = str(value).strip()
    if isinstance(value, Mapping | list) or not text.isprintable() or text.endswith("\\"):
        raise ValueError("a value is one line of Verilog")
    return _TRUTH.get(text.lower(), text)


def _constant(value: object) -> int:
    """A number as Python or Verilog writes it."""
    try:
        if found := _LITERAL.fullmatch(text := _expression(value)):
            return int(found[2], {"b": 2, "o": 8, "d": 10, "h": 16}[found[1].lower()])
        return int(text, 10 if text.isdecimal() else 0)
    except ValueError:
        raise ValueError(f"a tie is a whole number such as 5, 0x5 or 3'b101, not '{value}'") from None


def _ratio(given: Any) -> Any:
    """Take 1/3 as well as 0.5."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*([1-9]\d{0,8})\s*", str(given))
    return int(found[1]) / int(found[2]) if found else given


def _map_of(value_of: Callable[[Any], Any]) -> PlainValidator:
    def text(given: Any) -> str | None:
        found = {_identifier(name): value_of(value) for name, value in entries(given).items() if value is not None}
        return json.dumps(found, sort_keys=True) if found else None

    return PlainValidator(text)


def _absolute(given: Any) -> str | None:
    found = [os.path.abspath(os.path.expanduser(path)) for path in paths(given)]
    return json.dumps(found) if found else None


_AS_TEXT = PlainSerializer(lambda x: x and str(x))
Paths = Annotated[str | None, PlainValidator(_absolute), _AS_TEXT]
NetlistText = Annotated[Netlist, PlainValidator(lambda x: netlist_of(str(x))), _AS_TEXT]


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
    products_per_cycle: Annotated[float, BeforeValidator(_ratio), between(1 / _MAX_RATE, _MAX_RATE)] = 1.0
    netlist: NetlistText | None = Field(default=None, exclude=True)
    """This is no key. It is synthesized from the keys, unless the spec has one that was made from just those."""

    @model_validator(mode="after")
    def _find_netlist(self, info: ValidationInfo) -> Self:
        if self.verilog is not None:
            self._check_module()
            vars(self)["netlist"] = self.synthesized(info.context or Scope())
        return self

    def synthesized(self, scope: Scope, taps: Sequence[str] = ()) -> Netlist:
        """The module's netlist, from the scope if that has it. `taps` names the nets that it must be able to force."""
        recipe = self._recipe | ({"taps": list(taps)} if taps else {})
        return next((x for x in scope.netlists if x.recipe == recipe), None) or synthesize(recipe)

    def _check_module(self) -> None:
        ports = entries(self.ports)
        if self.model is not None:
            raise ValueError("a PE is either pe.model or pe.verilog")
        if unknown := [role for role in ports if role not in ROLES]:
            raise ValueError(f"pe.ports has no role '{unknown[0]}'; {suggest(unknown[0], ROLES)}")
        if self.top is None or not ports.keys() >= NEEDED_ROLES:
            raise ValueError("pe.verilog needs pe.top, and pe.ports with the module's names for a, b and out")
        if len(set(ports.values())) < len(ports):
            raise ValueError("pe.ports gives one port two roles")

    @property
    def _recipe(self) -> dict[str, Any]:
        lists, maps = ([key.removeprefix("pe.") for key in keys] for keys in (PATH_KEYS, MAP_KEYS))
        files = {name: paths(getattr(self, name)) for name in lists}
        return files | {"top": self.top} | {name: entries(getattr(self, name)) for name in maps}

    @property
    def rate(self) -> Fraction:
        """The products that it takes in a cycle."""
        return Fraction(self.products_per_cycle if self.name else 1).limit_denominator(_MAX_RATE)

    @property
    def name(self) -> str | None:
        """None for the built-in PE."""
        return self.top if self.verilog else self.model and str(self.model)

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
        if attrgetter(key)(spec) != off:
            yield f"{name} is the whole datapath, so {key} must be {'null' if off is None else off}"
    for key, wanted in (spec.pe.model.required_settings if spec.pe.model else {}).items():
        if attrgetter(key)(spec) != wanted:
            yield f"{name} is written for {key}: {wanted}; for anything else, set pe to null"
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
                f"without the role acc, {pe.top} is a multiplier, which takes two integers (tree.size 1) and keeps "
                "the product's last place; for anything else, let the module add to acc"
            )
        wanted["out"] = (
            max(wanted["a"][0] + wanted["b"][0], widths["out"]),
            "without the role acc it is a product, which",
        )
    for role, (bits, what) in wanted.items():
        is_padded = role != "out" and netlist.bits_read(role) <= bits < widths[role]
        if widths[role] != bits and not is_padded:
            yield f"{netlist.places.get(role, '')}{ports.get(role)} has {widths[role]} bits, and {what} needs {bits}"
    if depth is not None and "load" in widths:
        yield f"{pe.top} keeps no sum, so it has no use for the role load; tie that port in pe.ties"
    if depth is not None and (pe.cycles_to_output < depth or (pe.latency and not netlist.next_state)):
        yield f"{netlist.places.get('out', '')}{ports['out']} has a latency of {depth}; set pe.latency to {depth}"
    if depth is None and "acc" in widths and "load" not in widths:
        yield (
            f"{netlist.places.get('out', '')}{pe.top}'s output depends on earlier cycles; if it keeps its own sum, "
            "give it the role load beside acc, and if it is a pipeline, let each register take new data in every cycle"
        )
    if depth is None and pe.latency == 0:
        yield f"{pe.top} keeps its own sum, so pe.latency is at least 1"
    circuit(spec)  # It raises if the sums would depend on each other.
