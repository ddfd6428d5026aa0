"""A Verilog PE, bit-sliced: each gate is one vector instruction, and each bit of a vector is another output."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.threads import get_threads, run_all, spans
from hwsim.arith.tile import PORTABLE, VECTOR_BITS
from hwsim.datapaths.custom import planes
from hwsim.datapaths.custom.steps import SCALE_SHIFT, PeKernel, Vectors
from hwsim.datapaths.plan import ANY, Plan
from hwsim.pe.circuit import Bits, Circuit
from hwsim.spec import Spec
from hwsim.spec.pe import circuit, scale_format

_WORD = ir.IntType(64)
_GATES_A_BLOCK = 2000
"""LLVM's time grows faster than a basic block's length."""
_GATES_A_TASK, _GATES_TO_CUT_A_BIT = 1 << 28, 150


class Ports(NamedTuple):
    """The bits of each operand's code and of its scale's, the products of a step, and the accumulator's bits."""

    a: tuple[int, int]
    b: tuple[int, int]
    size: int
    sum_bits: int

    @classmethod
    def of(cls, spec: Spec) -> "Ports":
        a, b = ((x.number_format.bits, getattr(scale_format(x), "bits", 0)) for x in (spec.inputs, spec.weights))
        return cls(a, b, spec.tree.size, spec.accumulator.bits)

    def fields(self, role: str, steps: int) -> Array:
        """For `planes.cut`: each step has its codes' planes, and then its scale's."""
        code_bits, scale_bits = getattr(self, role)
        one = np.array(
            [(i, 0, code_bits) for i in range(self.size)] + [(0, SCALE_SHIFT, scale_bits)] * (scale_bits > 0)
        )
        return np.reshape(one + np.arange(steps)[:, None, None] * (self.size, 0, 0), (-1, 3))


class _Emitter:
    """Writes the function that takes one vector of lanes through all of k."""

    def __init__(self, of: Circuit, ports: Ports, sliced: str, width: int) -> None:
        self.nodes, self.ports, self.sliced, self.width = of.logic.nodes, ports, sliced, width
        self.vector, self.module = ir.VectorType(_WORD, width), ir.Module()
        function = ir.Function(self.module, planes.SIGNATURE, "pe")
        self.builder = b = ir.IRBuilder(function.append_basic_block())
        plane_address, word_address, sum_address, steps = function.args
        self.planes, sums = (b.inttoptr(x, self.vector.as_pointer()) for x in (plane_address, sum_address))
        self.words = b.inttoptr(word_address, _WORD.as_pointer())

        first = self.values(
            of.start, lambda name, bit: self.load(sums, _WORD(ports.sum_bits + bit)) if name == "acc" else None
        )
        entry, head, body, done = b.block, *(function.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        step, state = b.phi(_WORD), [b.phi(self.vector) for _ in first]
        b.cbranch(b.icmp_signed("<", step, steps), body, done)
        b.position_at_end(body)
        following = self.values(
            of.step, lambda name, bit: state[bit] if name == "state" else self.operand(step, name, bit)
        )
        for phi, before, after in zip(
            (step, *state), (_WORD(0), *first), (b.add(step, _WORD(1)), *following), strict=True
        ):
            phi.add_incoming(before, entry)
            phi.add_incoming(after, b.block)
        b.branch(head)
        b.position_at_end(done)
        for bit, value in enumerate(self.values(of.finish, lambda name, bit: state[bit])):
            b.store(value, b.gep(sums, [_WORD(bit)]), align=8)
        b.ret_void()

    def load(self, pointer: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(pointer, [index]), align=8)

    def operand(self, step: Any, name: str, bit: int) -> Any:
        """The sliced operand's bit is a plane. The other's is the same in all lanes."""
        b, size, (code_bits, scale_bits), is_scale = (
            self.builder,
            self.ports.size,
            getattr(self.ports, name[0]),
            len(name) > 1,
        )
        if name[0] == self.sliced:
            offset = bit + size * code_bits * is_scale
            return self.load(self.planes, b.add(b.mul(step, _WORD(size * code_bits + scale_bits)), _WORD(offset)))
        slot, position = (0, SCALE_SHIFT + bit) if is_scale else divmod(bit, code_bits)
        word = self.load(self.words, b.add(b.mul(step, _WORD(size)), _WORD(slot)))
        lone = b.insert_element(self.vector(None), b.ashr(b.shl(word, _WORD(63 - position)), _WORD(63)), _WORD(0))
        return b.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), self.width)(None))

    def values(self, wanted: Bits, inputs: Callable[[str, int], Any]) -> list[Any]:
        """Nodes are emitted in the order of their making, which is depth first and so keeps few of them alive."""
        b, known, needed = self.builder, {0: self.vector(None)}, {bit >> 1 for bit in wanted}
        for node in range(max(needed, default=0), 0, -1):
            if node in needed and self.nodes[node][0].isupper():
                needed.update(bit >> 1 for bit in self.nodes[node][1:])

        def value(bit: int) -> Any:
            if bit >> 1 not in known:  # A register that nothing has cleared has no say in the output.
                known[bit >> 1] = inputs(*self.nodes[bit >> 1][:2]) or known[0]
            return b.not_(known[bit >> 1]) if bit & 1 else known[bit >> 1]

        for count, node in enumerate(sorted(x for x in needed if self.nodes[x][0].isupper()), 1):
            kind, x, y, z = self.nodes[node]
            if kind == "MUX":
                known[node] = b.or_(b.and_(value(x), value(y)), b.and_(value(x ^ 1), value(z)))
            else:
                known[node] = (b.and_ if kind == "AND" else b.xor)(value(x), value(y))
            if count % _GATES_A_BLOCK == 0:
                b.branch(block := b.append_basic_block())
                b.position_at_end(block)
        return [value(bit) for bit in wanted]


@cache
def _target(isa: str) -> tuple[str, str]:
    """The host's CPU as numba takes it, or a generic one."""
    return ("", "") if isa == PORTABLE else cpu_target.target_context.codegen().magic_tuple()[1:]


class _Identity(NamedTuple):
    circuit: Circuit

    def __hash__(self) -> int:
        return id(self.circuit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.circuit is other.circuit


@lru_cache(maxsize=32)
def _compiled(of: _Identity, ports: Ports, sliced: str, isa: str) -> tuple[Any, int]:
    """The engine, which owns the machine code, and the code's address."""
    text = str(_Emitter(of.circuit, ports, sliced, VECTOR_BITS[isa] // 64).module)
    with global_compiler_lock:
        cpu, features = _target(isa)
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu, features, opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
        engine.finalize_object()
        return engine, engine.get_function_address("pe")


class SlicedKernel(PeKernel):
    implements: ClassVar = PeKernel.implements | {"pe.verilog": ANY, "pe.netlist": ANY}

    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        spec, ports, lanes = self.spec, Ports.of(self.spec), VECTOR_BITS[self.isa]
        shape = count, rows, cols = len(a.rows.batches), len(a.rows.rows), len(b.rows.rows)
        steps, logic = len(a.rows.ks) // ports.size, circuit(spec)
        gates = len(spec.pe.netlist.gates) + 1 if spec.pe.netlist else 1
        # The lanes run across the columns, whose planes are kept, unless the rows fill them better.
        cutting = _GATES_TO_CUT_A_BIT * ports.a[0] * ports.size * lanes / 512
        by_column = -(-cols // lanes) * rows * gates <= -(-rows // lanes) * (cols * gates + cutting)
        role, sliced, other, axis = ("b", b, a, 2) if by_column else ("a", a, b, 1)
        _, address = engine = _compiled(_Identity(logic), ports, role, self.isa)
        fields, out = ports.fields(role, steps), np.empty(shape, np.int64)
        starts = (
            flat(start, np.int64),
            [n // 8 for n in np.broadcast_to(np.ascontiguousarray(start, np.int64), shape).strides],
        )
        outputs = out.reshape(-1), [rows * cols, cols, 1]

        def cut(batch: int, first: int) -> Array:
            made = aligned(int(fields[:, 2].sum()) * lanes // 64, np.int64)
            planes.cut(*sliced, batch, first, fields, lanes // 64, made, np.zeros(64, np.int64))
            return made

        def work(task: tuple[int, int, tuple[int, int]], engine: object = engine) -> None:
            batch, first, span = task
            made = plan.kept((self, batch, first), partial(cut, batch, first)) if by_column else cut(batch, first)
            given, taken = (
                planes.Strided(x, batch * s[0] + first * s[axis], s[axis], s[3 - axis]) for x, s in (starts, outputs)
            )
            sums = aligned(2 * ports.sum_bits * lanes // 64, np.int64).reshape(2, ports.sum_bits, -1)
            scratch = sums, np.empty(len(other.rows.ks), np.int64), np.zeros(64, np.int64)
            used = min(shape[axis] - first, lanes)
            planes.accumulate(address, made, used, *other, batch, *span, steps, given, taken, *scratch)

        blocks = [(batch, first) for batch in range(count) for first in range(0, shape[axis], lanes)]
        # Enough tasks for the threads, and none so long that Ctrl-C would wait.
        cost = shape[3 - axis] * steps * gates
        parts = max(cost // _GATES_A_TASK, min(-(-4 * (get_threads() - 1) // max(len(blocks), 1)), cost >> 22), 1)
        run_all(work, [(*block, span) for block in blocks for span in spans(shape[3 - axis], parts)])
        return out
