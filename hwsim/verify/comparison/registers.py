"""A stuck bit in one PE's register, found by injecting each that could have reached the wrong outputs."""

from itertools import product

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.faults import fault_map
from hwsim.datapaths.faults.dense import DenseProduct
from hwsim.datapaths.faults.hits import Part
from hwsim.datapaths.interface import Masks
from hwsim.errors import OperandError
from hwsim.spec.fault_sites import MAX_BITS, holder_of, rows_with, sites_of
from hwsim.spec.faults import Fault, Kind, Site
from hwsim.verify.comparison.pair import Finding, TensorPair
from hwsim.verify.identification.evidence import spaced
from hwsim.verify.vectors import Workload

_OUTPUTS_TRIED, _MOST_PRODUCTS, _MOST_CONFIRMED = 8, 1 << 25, 32
_LEAST_EVIDENCE = 2
"""Some fault or other can explain a single wrong number."""


def stuck_register(pair: TensorPair, workload: Workload) -> Finding | None:
    """It must give every output bit for bit. Faults that the operands do not tell apart are all named."""
    spec, wrong = workload.spec, np.flatnonzero(pair.wrong)
    if not workload.datapath.adds_exact_products or spec.sparsity.is_on or spec.protection.dead:
        return None
    places, measured = np.unravel_index(wrong, pair.wrong.shape), pair.matrices[1]
    # A fault travels right and down, so it lies no further on than the first wrong output.
    row, col = (x and int((places[x[0]] % x[1]).min()) for x in map(pair.array_index, ("row", "col")))
    sites = [site for site in sites_of(spec) if holder_of(spec, site).bits <= MAX_BITS]
    homes = [(site, (r, col)) for site in sites for r in (rows_with(spec, site) if row is None else [row])]
    if (
        len(wrong) < _LEAST_EVIDENCE
        or sum(2 * holder_of(spec, x).bits for x, _ in homes) * workload.sizes.k > _MOST_PRODUCTS
    ):
        return None
    try:
        suspects = [x for home in homes for x in _suspects(workload, *home, measured, spaced(wrong, _OUTPUTS_TRIED))]
        fits = [x for x in suspects[:_MOST_CONFIRMED] if _gives(workload, x, measured, pair.known)]
    except OperandError:  # A fault has made a NaN.
        return None
    if not fits:
        return None
    first, *others = fits
    assert first.pe is not None
    text = _described(first) + "".join(f", or {_described(x)}" for x in others[:2])
    text += f", or one of {len(others) - 2} more that these operands do not tell apart" * (len(others) > 2)
    details: dict[str, object] = {
        "of": str(first.site),
        "bits": [first.bit],
        "levels": [int(first.kind is Kind.STUCK_1)],
    }
    details |= {"row": first.pe[0], "col": first.pe[1], "faults": [fault.to_dict() for fault in fits]}
    return Finding("stuck_bit", text, 1.0, details)


def _described(fault: Fault) -> str:
    return f"{fault.site} bit {fault.bit} is stuck at {fault.kind[-1]} in PE {fault.pe}"


def _suspects(
    workload: Workload, site: Site, pe: tuple[int, int | None], measured: Array, outputs: Array
) -> list[Fault]:
    """The bits and levels of this register that give these outputs. All are tried side by side."""
    plan, holder = workload.planned()[0], holder_of(workload.spec, site)
    call = plan.call(workload.operand("inputs"), *workload.preloads())
    every_bit = Fault(site=site, pe=pe, kind=Kind.STUCK_0)
    faults, left = fault_map(plan, call, [every_bit]), list(product(range(holder.bits), (Kind.STUCK_0, Kind.STUCK_1)))
    [marks] = (hit.marks for hit in faults.hits)
    for g, m, n in zip(*np.unravel_index(outputs, measured.shape), strict=True):
        if not (left and marks["m"][m] and marks["n"][n]):
            return []
        bits = np.array([[holder.mask(range(bit, bit + 1))] for bit, _ in left]) * marks["k"]
        masks = Masks(~bits, bits * np.array([[kind is Kind.STUCK_1] for _, kind in left]))
        part = Part(
            np.full(len(left), g), np.full((len(left), 1), m), np.full((len(left), 1), n), {holder.stage: masks}
        )
        sums = DenseProduct.of(plan, call, faults, part).sums().registers.ravel()
        left = [one for one, found in zip(left, sums, strict=True) if found == measured[g, m, n]]
    return [every_bit.model_copy(update={"bit": bit, "kind": kind}) for bit, kind in left]


def _gives(workload: Workload, fault: Fault, measured: Array, known: Array | None) -> bool:
    sums = workload.on(workload.spec.with_faults([fault])).sums().registers
    return bool(np.all(sums == measured, where=True if known is None else known))
