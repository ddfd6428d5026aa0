"""What a compiled network consists of. Everything here is plain data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from operator import itemgetter
from typing import Any

from hwsim.spec import Spec


class Place(StrEnum):
    """Where an operation runs."""

    ARRAY = "array"
    INTEGER = "integer"
    FLOAT = "float"
    CONVERSION = "conversion"
    """Between floats and codes."""
    LAYOUT = "layout"
    """It only moves elements, or works out shapes, indices and masks."""


@dataclass(frozen=True)
class Ref:
    """A value of the program. Its inputs are numbered first, and then its nodes."""

    index: int


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    name: str
    place: Place
    label: str
    """What it does, in the model's terms."""
    args: tuple[Any, ...]
    types: str = ""
    """For a layer that came quantized, the types of its input and bias, as in `/int16/int32`."""

    @property
    def kind(self) -> str:
        """`conv`, `linear` or `matmul`; empty off the array."""
        return str(self.args[2].kind) if self.place is Place.ARRAY else ""

    @property
    def typed_kind(self) -> str:
        """What a layer rule's `kind:` pattern matches."""
        return self.kind + self.types


@dataclass(frozen=True)
class Axis:
    """An axis whose length may vary. Axes with the same symbol have the same length."""

    symbol: str
    least: int
    most: int | None


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int | Axis, ...]
    is_batched: bool
    """Its first axis counts independent samples."""
    other_sizes: tuple[Any, ...] | None = None
    """If an image may have another height and width than `shape` says: the conditions that they must meet.

    Each is a list of a name in `batches.CONDITIONS` and its operands, which are numbers or such lists.
    """


@dataclass(frozen=True, eq=False)
class Program:
    spec: Spec
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    output_axes: tuple[int | None, ...]
    """The axis of each output that counts samples."""
    parameters: dict[str, Any]
    """The model's arguments by name: nested lists and dicts with a `Ref` for each tensor."""
    positional: tuple[str, ...]
    required: tuple[str, ...]
    """The arguments that a call cannot leave out, since the model's defaults are not what was compiled."""
    structure: Any
    """The model's result, with an index into `outputs` for each leaf."""
    notes: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.place is Place.ARRAY]


def spec_of(program: Program, node: Node) -> Spec:
    """Return the spec that a node runs on, with its layer rules applied."""
    if node.place is Place.LAYOUT:
        return program.spec
    return program.spec.for_layer(node.name, node.typed_kind)


def with_netlists(program: Program) -> Program:
    """The program with every node's netlist in its spec, so that it needs no Verilog sources, here or elsewhere."""
    if not program.spec.netlists:
        return program
    specs = (spec_of(program, node) for node in program.nodes)
    spec = program.spec.with_netlists(x for one in specs for x in (one.pe.netlist, one.tapped))
    return program if spec is program.spec else replace(program, spec=spec)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to everything inside nested lists, tuples and dicts. Named tuples are leaves."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def refs(tree: Any) -> Iterator[Ref]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Ref))


def resolver(tree: Any, constants: dict[Any, tuple[int, Any]]) -> Callable[[list[Any]], Any]:
    """A function that gives nested lists and tuples with a value for each `Ref`.

    The other parts join `constants`, each with its index, counted from the end, in the list that the function takes.
    """

    def is_one_value(item: Any) -> bool:
        return isinstance(item, Ref) or not any(refs(item))

    def index(item: Any) -> int:
        if isinstance(item, Ref):
            return item.index
        key = (type(item), item) if isinstance(item, str | int) else id(item)
        return constants.setdefault(key, (-1 - len(constants), item))[0]

    if is_one_value(tree):
        return itemgetter(index(tree))
    nested = [(at, resolver(item, constants)) for at, item in enumerate(tree) if not is_one_value(item)]
    indices = [index(item if is_one_value(item) else None) for item in tree]
    is_tuple = isinstance(tree, tuple)
    if is_tuple and len(tree) > 1 and not nested:
        return itemgetter(*indices)

    def resolve(values: list[Any]) -> Any:
        items = [*map(values.__getitem__, indices)]
        for at, part in nested:
            items[at] = part(values)
        return tuple(items) if is_tuple else items

    return resolve
