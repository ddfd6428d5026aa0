"""A Verilog PE after synthesis: gates and flip-flops, with its ports named by their roles."""

import base64
import json
import zlib
from functools import lru_cache
from itertools import takewhile
from typing import Any, Self

from hwsim.errors import SpecError

MAX_GATES = 50_000
_MAX_JSON_BYTES = 16 << 20
_PREFIX = "netlist+zlib:"
GATE_INPUTS = {"NOT": 1, "MUX": 3, **dict.fromkeys(("AND", "OR", "XOR", "NAND", "NOR", "XNOR", "ANDNOT", "ORNOT"), 2)}
"""Yosys's gates. MUX(a, b, s) is b where s is 1, and ANDNOT(a, b) is a and not b."""
DATA_ROLES = ("a", "b", "acc", "a_scale", "b_scale")
CONTROL_ROLES = ("reset", "reset_n", "enable", "load")
ROLES = (*DATA_ROLES, "out", "clock", *CONTROL_ROLES)


class Netlist(str):
    """Text that holds a netlist whole, so that a spec stays frozen, hashable and free of its sources.

    Nets 0 and 1 are the constants. Then come the inputs, the flip-flops' outputs, and the gates in the order of their
    evaluation. Each port lists its nets from the lowest bit.
    """

    recipe: dict[str, Any]
    """The settings that it was synthesized from."""
    widths: dict[str, int]
    """The inputs' widths by role, in the order of their nets. The clock has no net."""
    next_state: list[int]
    """The net that each flip-flop takes at the clock's edge."""
    gates: list[list[Any]]
    """Each is its kind, and then its input nets."""
    out: list[int]
    places: dict[str, str]
    """The file and line of each role's port."""
    taps: dict[str, int]
    """The widths of the nets that it can force. Its last input, `taps`, has their keep bits and then their toggles."""

    def __new__(cls, text: str) -> Self:
        netlist = super().__new__(cls, text)
        try:
            stream = zlib.decompressobj()
            fields = json.loads(stream.decompress(base64.b64decode(text.removeprefix(_PREFIX)), _MAX_JSON_BYTES))
            for name in cls.__annotations__:
                setattr(netlist, name, ({"taps": {}} | fields)[name])
            is_sound = stream.eof and netlist._is_sound()
        except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError, zlib.error):
            is_sound = False
        if not is_sound:
            raise SpecError("a stored netlist is damaged; leave `netlists` out, and it is synthesized from pe.verilog")
        return netlist

    @staticmethod
    def text_of(fields: dict[str, Any]) -> str:
        return _PREFIX + base64.b64encode(zlib.compress(json.dumps(fields, separators=(",", ":")).encode())).decode()

    @lru_cache(maxsize=64)  # noqa: B019
    def forced(self, keep: int, toggle: int) -> "Netlist":
        """The plain netlist in which the tapped bits x are (x & keep) ^ toggle."""
        widths = {role: bits for role, bits in self.widths.items() if role != "taps"}
        first, count = 2 + sum(widths.values()), self.widths["taps"]
        ties = [mask >> bit & 1 for mask in (keep, toggle) for bit in range(count // 2)]

        def moved(nets: list[int]) -> list[int]:
            return [net if net < first else ties[net - first] if net < first + count else net - count for net in nets]

        gates = [[kind, *moved(inputs)] for kind, *inputs in self.gates]
        fields = {"widths": widths, "gates": gates, "next_state": moved(self.next_state), "out": moved(self.out)}
        return netlist_of(self.text_of(fields | {"recipe": self.recipe, "places": self.places}))

    def bits_read(self, role: str) -> int:
        """Count an input's bits up to the highest one that the output depends on."""
        first = 2 + sum(self.widths[x] for x in takewhile(role.__ne__, self.widths))
        read = {*self.out, *self.next_state, *(net for _, *inputs in self.gates for net in inputs)}
        return max((i + 1 for i in range(self.widths[role]) if first + i in read), default=0)

    def _is_sound(self) -> bool:
        """A saved program brings its netlist, and machine code is made from that."""

        def are_below(end: int, nets: list[int]) -> bool:
            return all(type(net) is int and 0 <= net < end for net in nets)

        has_inputs = {"a", "b"} <= self.widths.keys() <= {*DATA_ROLES, *CONTROL_ROLES, "taps"}
        if not (has_inputs and are_below(MAX_GATES, [*self.widths.values(), len(self.out) - 1])):
            return False
        first = 2 + sum(self.widths.values()) + len(self.next_state)
        return (
            len(self.gates) + len(self.next_state) <= MAX_GATES
            and self.widths.get("taps", 0) == 2 * sum(self.taps.values())
            and self.widths.keys() - {"taps"} | {"out"} == self.recipe["ports"].keys() - {"clock"}
            and all(isinstance(x, list) for x in (self.gates, self.next_state, self.out))
            and all(place.isprintable() for place in self.places.values())
            and all(len(x) == GATE_INPUTS[kind] and are_below(first + i, x) for i, (kind, *x) in enumerate(self.gates))
            and are_below(first + len(self.gates), [*self.next_state, *self.out])
        )


@lru_cache(maxsize=32)
def netlist_of(text: str) -> Netlist:
    return Netlist(text)
