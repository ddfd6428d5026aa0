"""Compiles a circuit with LLVM, bit-sliced: a gate is one vector instruction, and each bit of a vector is a lane."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from hwsim.arith.arrays import Array
from hwsim.arith.tile import PORTABLE, VECTOR_BITS
from hwsim.datapaths.custom.planes import SIGNATURE
from hwsim.datapaths.custom.steps import SCALE_SHIFT
from hwsim.errors import HwsimError, SlowPathWarning, warn
from hwsim.pe.circuit import Bits, Circuit, Logic

_WORD = ir.IntType(64)
_FAN_IN = {"AND": 2, "XOR": 2, "MUX": 3}
_FEATURES = {"avx512": "+avx512f", "avx2": "+avx2", PORTABLE: ""}
_TRUTH_COLUMNS = 0xF0, 0xCC, 0xAA
_CUTS_KEPT, _MAPPING_ROUNDS = 6, 3
_TRIALS, _TRIAL_STEPS = 6, 2


class Field(NamedTuple):
    """Some bits of one of a step's words."""

    slot: int
    first_bit: int
    bits: int


class InputLayout(NamedTuple):
    """Where compiled code finds its inputs."""

    sliced: str
    """The operand, a or b, that differs from lane to lane, and comes as planes. The other comes as words."""
    size: int
    """The products of a step."""
    code_bits: tuple[int, ...]
    scale_bits: tuple[int, ...]
    """Both have a's, and then b's."""

    def fields(self, role: str) -> list[Field]:
        """A step's codes, and then its scale. Planes lie in this order."""
        side = "ab".index(role)
        codes = [Field(slot, 0, self.code_bits[side]) for slot in range(self.size)]
        return codes + [Field(0, SCALE_SHIFT, self.scale_bits[side])] * (self.scale_bits[side] > 0)

    def wires(self, role: str) -> dict[tuple[str, int], tuple[int, int]]:
        """For each of an operand's inputs to the circuit, in the order of the planes: its slot and its bit."""
        side = "ab".index(role)
        names = [(role, i) for i in range(self.size * self.code_bits[side])]
        names += [(f"{role}_scale", i) for i in range(self.scale_bits[side])]
        places = [(slot, first + i) for slot, first, bits in self.fields(role) for i in range(bits)]
        return dict(zip(names, places, strict=True))

    @property
    def shared(self) -> str:
        return "b" if self.sliced == "a" else "a"


def _literals(logic: Logic, node: int) -> list[int]:
    """What a gate reads. An input reads nothing."""
    kind, *literals = logic.nodes[node]
    return literals[: _FAN_IN.get(kind, 0)]


def _evaluate(logic: Logic, cone: Iterable[int], known: dict[int, int]) -> None:
    """Add the cone's gates to `known`, whose Python integers have one bit for each lane."""
    for node in sorted(cone):
        match logic.nodes[node][0], [known[bit >> 1] ^ -(bit & 1) for bit in _literals(logic, node)]:
            case "AND", [x, y]:
                known[node] = x & y
            case "XOR", [x, y]:
                known[node] = x ^ y
            case "MUX", [select, x, y]:
                known[node] = select & x | ~select & y


def _lookup_tables(logic: Logic, wanted: Bits) -> dict[int, frozenset[int]]:
    """Cover the gates with few functions of three inputs, by area flow, as FPGA tools do. Each root has its leaves."""
    inputs = {node: x for node in sorted(logic.cone(wanted, ())) if (x := [bit >> 1 for bit in _literals(logic, node)])}
    uses: dict[int, float] = dict(Counter(itertools.chain((bit >> 1 for bit in wanted), *inputs.values())))
    cuts: dict[int, list[frozenset[int]]] = {}
    flow = dict.fromkeys(uses, 0.0)

    def cost(cut: frozenset[int]) -> float:
        return sum(map(flow.__getitem__, cut))

    for _ in range(_MAPPING_ROUNDS):
        for node, own in inputs.items():
            if node not in cuts:
                choices = itertools.product(*([frozenset([x]), *cuts.get(x, ())] for x in own))
                cuts[node] = list({cut for parts in choices if len(cut := frozenset.union(*parts)) <= 3})
            cuts[node] = sorted(cuts[node], key=cost)[:_CUTS_KEPT]
            flow[node] = (1 + cost(cuts[node][0])) / uses[node]
        used = Counter(bit >> 1 for bit in wanted)
        for node in reversed(inputs):
            if node in used:
                used.update(cuts[node][0])
        uses = {node: (count + 2 * max(used[node], 1)) / 3 for node, count in uses.items()}
    return {node: cuts[node][0] for node in inputs if node in used}


class _PolarVector(NamedTuple):
    """A vector, or its complement. The gates absorb complements, which then take no instruction."""

    vector: Any
    is_inverted: bool = False

    def flipped(self, flips: int = 1) -> "_PolarVector":
        return _PolarVector(self.vector, self.is_inverted != bool(flips))


class _CircuitWriter:
    """Writes the function that takes one vector of lanes through all of k."""

    def __init__(self, circuit: Circuit, layout: InputLayout, isa: str) -> None:
        self.circuit, self.logic, self.layout = circuit, circuit.logic, layout
        self.module, self.vector = ir.Module(), ir.VectorType(_WORD, VECTOR_BITS[isa] // 64)
        function = ir.Function(self.module, SIGNATURE, "pe")
        self.builder, self.arguments = ir.IRBuilder(function.append_basic_block()), function.args
        self.has_ternary_logic = isa == "avx512"
        self.plane_of = {name: i for i, name in enumerate(layout.wires(layout.sliced))}
        self.place_of = layout.wires(layout.shared)

    def text(self) -> str:
        b, circuit, (_, _, starts, sums, steps) = self.builder, self.circuit, self.arguments
        first = self.vectors(circuit.start, lambda name, bit: name == "acc" and self.load(starts, _WORD(bit)))
        entry, head, body, done = b.block, *(b.append_basic_block() for _ in range(3))
        b.branch(head)

        b.position_at_end(head)
        step, state = b.phi(_WORD), [b.phi(self.vector) for _ in first]
        b.cbranch(b.icmp_signed("<", step, steps), body, done)

        b.position_at_end(body)
        following = self.vectors(
            circuit.step, lambda name, bit: state[bit] if name == "state" else self.operand(step, name, bit)
        )
        for phi, before, after in zip(
            (step, *state), (_WORD(0), *first), (b.add(step, _WORD(1)), *following), strict=True
        ):
            phi.add_incoming(before, entry)
            phi.add_incoming(after, b.block)
        b.branch(head)

        b.position_at_end(done)
        for bit, value in enumerate(self.vectors(circuit.finish, lambda name, bit: name == "state" and state[bit])):
            b.store(value, self.element(sums, _WORD(bit), self.vector), align=8)
        b.ret_void()
        return str(self.module)

    def element(self, address: Any, index: Any, kind: Any) -> Any:
        return self.builder.gep(self.builder.inttoptr(address, kind.as_pointer()), [index])

    def load(self, address: Any, index: Any, kind: Any = None) -> Any:
        return self.builder.load(self.element(address, index, kind or self.vector), align=8)

    def operand(self, step: Any, name: str, bit: int) -> Any:
        """A bit of the sliced operand is a plane. A bit of the other is the same in all lanes."""
        b, (planes, words, *_) = self.builder, self.arguments
        if (name, bit) in self.plane_of:
            return self.load(planes, b.add(b.mul(step, _WORD(len(self.plane_of))), _WORD(self.plane_of[name, bit])))
        if (name, bit) not in self.place_of:
            return None
        slot, position = self.place_of[name, bit]
        word = self.load(words, b.add(b.mul(step, _WORD(self.layout.size)), _WORD(slot)), _WORD)
        lone = b.insert_element(self.vector(None), b.ashr(b.shl(word, _WORD(63 - position)), _WORD(63)), _WORD(0))
        return b.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), self.vector.count)(None))

    def vectors(self, wanted: Bits, read: Callable[[str, int], Any]) -> list[Any]:
        """The vectors of these bits. An input that `read` lacks is a register that has no say in the output."""
        known: dict[int, _PolarVector] = {}

        def signal(bit: int) -> _PolarVector:
            if bit >> 1 not in known:
                known[bit >> 1] = _PolarVector(read(*self.logic.nodes[bit >> 1][:2]) or self.vector(None))
            return known[bit >> 1].flipped(bit & 1)

        if self.has_ternary_logic:
            for node, leaves in _lookup_tables(self.logic, wanted).items():
                known[node] = self.ternary(node, {leaf: signal(2 * leaf) for leaf in sorted(leaves)})
        else:
            for node in sorted(self.logic.cone(wanted, ())):
                if literals := _literals(self.logic, node):
                    known[node] = self.gate(self.logic.nodes[node][0], *map(signal, literals))
        return [self.builder.not_(x.vector) if x.is_inverted else x.vector for x in map(signal, wanted)]

    def ternary(self, node: int, leaves: dict[int, _PolarVector]) -> _PolarVector:
        """AVX-512 has any function of three inputs as one instruction, which takes its truth table."""
        columns = dict(zip(leaves, _TRUTH_COLUMNS, strict=False))
        _evaluate(self.logic, self.logic.cone([2 * node], leaves), columns)
        operands = [x.vector for x in leaves.values()]
        kind = ir.FunctionType(self.vector, [*[self.vector] * 3, ir.IntType(32)])
        function = self.module.declare_intrinsic("llvm.x86.avx512.pternlog.q.512", (), kind)
        return _PolarVector(self.builder.call(function, [*(operands * 3)[:3], ir.IntType(32)(columns[node] & 0xFF)]))

    def gate(self, kind: str, x: _PolarVector, y: _PolarVector, *third: _PolarVector) -> _PolarVector:
        b = self.builder
        if kind == "MUX":
            if_set, if_clear = self.gate("AND", x, y), self.gate("AND", x.flipped(), *third)
            return self.gate("XOR", if_set, if_clear)
        if kind == "XOR":
            return _PolarVector(b.xor(x.vector, y.vector), x.is_inverted != y.is_inverted)
        if x.is_inverted and y.is_inverted:
            return _PolarVector(b.or_(x.vector, y.vector), True)
        return _PolarVector(b.and_(*(b.not_(z.vector) if z.is_inverted else z.vector for z in (x, y))))


class MachineCode:
    """A compiled circuit. Its `address` holds a function of `planes.SIGNATURE` for as long as this object lives."""

    def __init__(self, circuit: Circuit, layout: InputLayout, isa: str) -> None:
        self.circuit, self.layout = circuit, layout
        self.lanes, text = VECTOR_BITS[isa], _CircuitWriter(circuit, layout, isa).text()
        with global_compiler_lock:
            target = llvm.Target.from_triple(llvm.get_process_triple())
            # No CPU is named, so that `avx2` has only the instructions and the registers of AVX2 on any host.
            machine = target.create_target_machine("", _FEATURES[isa], opt=2, jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("pe")

    def is_right(self) -> bool:
        """Whether it agrees with the circuit, evaluated on Python integers, in a few short sums of random numbers."""
        rng, layout, width = np.random.default_rng(0), self.layout, self.lanes // 64
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(self.address)
        shapes = (_TRIAL_STEPS, len(layout.wires(layout.sliced)), width), (_TRIAL_STEPS, layout.size), (64, width)
        for _ in range(_TRIALS):
            given = [rng.integers(0, 1 << 64, shape, np.uint64) for shape in shapes]
            sums = np.zeros((len(self.circuit.finish), width), np.uint64)
            run(*(x.ctypes.data for x in (*given, sums)), _TRIAL_STEPS)
            if _integers(sums) != [x % (1 << self.lanes) for x in self._expected(*given)]:
                return False
        return True

    def _expected(self, planes: Array, words: Array, starts: Array) -> list[int]:
        circuit, layout, logic = self.circuit, self.layout, self.circuit.logic

        def values_of(wanted: Bits, name: str, values: list[int], operands: dict[tuple[str, int], int]) -> list[int]:
            inputs, cone = operands | {(name, bit): x for bit, x in enumerate(values)}, logic.cone(wanted, ())
            known = {node: inputs.get(logic.nodes[node][:2], 0) for node in cone}
            _evaluate(logic, cone, known)
            return [known[bit >> 1] ^ -(bit & 1) for bit in wanted]

        state = values_of(circuit.start, "acc", _integers(starts), {})
        for own_planes, own_words in zip(planes, words.tolist(), strict=True):
            sliced = dict(zip(layout.wires(layout.sliced), _integers(own_planes), strict=True))
            shared = {wire: -(own_words[slot] >> bit & 1) for wire, (slot, bit) in layout.wires(layout.shared).items()}
            state = values_of(circuit.step, "state", state, sliced | shared)
        return values_of(circuit.finish, "state", state, {})


def _integers(planes: Array) -> list[int]:
    return [int.from_bytes(plane.tobytes(), "little") for plane in planes]


@lru_cache(maxsize=32)
def compiled(circuit: Circuit, layout: InputLayout, isa: str) -> MachineCode:
    """Checked code for this instruction set, or else the portable code.

    Other kernels are checked against their portable twins, once, and kept on disk. This one is compiled in each
    process, where a twin would double the wait.
    """
    if (code := MachineCode(circuit, layout, isa)).is_right():
        return code
    if isa == PORTABLE:
        raise HwsimError("the kernel for a Verilog PE differs from its gates on this CPU; use the reference kernels")
    warn(
        f"the {isa} kernel for a Verilog PE differs from its gates on this CPU, "
        "so the portable one, which is slower, takes its place; please report this",
        SlowPathWarning,
    )
    return compiled(circuit, layout, PORTABLE)
