"""How often the nets of a Verilog PE change, on a layer's own operands in the order in which its PEs get them."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import hashed, stream_key
from hwsim.datapaths import datapath_of
from hwsim.datapaths.custom.steps import reference_steps
from hwsim.datapaths.faults.dense import along_k
from hwsim.datapaths.plan import NOTHING
from hwsim.engine.backend import backend_named
from hwsim.graph.trace import LayerTrace
from hwsim.pe.activity import toggles
from hwsim.reference.pe import operand_ports
from hwsim.spec.sections import BiasPosition
from hwsim.verify.vectors import Workload

PLACES, PES, CYCLES = 8, 8, 33
"""At so many places along k, so many PEs are each watched for so many cycles."""


def toggles_per_step(layer: LayerTrace) -> float:
    """The mean for one cycle in which a PE works."""
    work = Workload.from_trace(layer)
    work, netlist = work.on(work.spec.without_faults), layer.spec.pe.netlist
    assert netlist is not None
    streamed, sizes = work.tiling.axes[2], work.sizes._asdict() | {"k": -(-work.sizes.k // work.spec.tree.size)}
    cycles, total = min(CYCLES, sizes[streamed]), 0.0
    for place in range(PLACES):
        draws = hashed(stream_key(layer.name, place), (4, 1, PES)).astype(np.int64) >> 1 & (1 << 62) - 1
        at = {x: draw % (sizes[x] - (cycles - 1) * (x == streamed)) for x, draw in zip("gmkn", draws, strict=True)}
        step = int(at.pop("k")[0, 0])
        if streamed == "k":
            dots = work.dots(*(x[0] for x in at.values()))
            stream = [_ports(dots, step + cycle) for cycle in range(cycles)]
        else:
            # Where only one vector streams through, a PE's next work is another tile's.
            moving = streamed if cycles > 1 else "n" if streamed == "m" else "m"
            count = cycles if cycles > 1 else CYCLES
            stride = 1 if cycles > 1 else work.spec.array.cols
            at[moving] = (at[moving] + stride * np.arange(count)[:, None]) % sizes[moving]
            ports = _ports(work.dots(*(x.ravel() for x in np.broadcast_arrays(*at.values()))), step)
            stream = [ports[cycle * PES : (cycle + 1) * PES] for cycle in range(count)]
        total += toggles(netlist, stream) / (PES * max(len(stream) - 1, 1))
    return total / PLACES


def _ports(dots: Workload, step: int) -> list[dict[str, int]]:
    """What each of these outputs gives its PE in this step, with its sum so far."""
    spec, isa, datapath = dots.spec, backend_named("vector").isa, datapath_of(dots.spec)
    a, b, first = dots.operand("inputs"), dots.operand("weights"), step * spec.tree.size
    start, bias = dots.preloads()
    bias = bias if spec.bias.position is BiasPosition.FIRST else NOTHING
    sums: Array = datapath.plan(along_k(b, 1, 0, first), isa)(along_k(a, 2, 0, first), start, bias).codes.ravel()
    plan = datapath.plan(along_k(b, 1, first, first + spec.tree.size), None)
    steps = reference_steps(plan, plan.call(along_k(a, 2, first, first + spec.tree.size)))
    is_own = spec.pe.keeps_its_sum  # Its port then holds the first code throughout.
    return [
        operand_ports(spec, one) | {"acc": 0 if is_own else int(acc)}
        for (_, [one], _), acc in zip(steps, sums, strict=True)
    ]
