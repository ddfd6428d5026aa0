"""Recognizing an approximate multiplier from integer sums, and recovering its table.

A sum that does not overflow is linear in the table's entries. It is also linear in the weights of the partial products
(a bit of a times a bit of b), which are far fewer, and which describe truncated and broken-array multipliers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats.multipliers import MAX_INDEX_BITS
from hwsim.spec import Spec
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.vectors.recipes import Dice
from hwsim.verify.words import Word

_RULE_SAMPLE, _TABLE_SAMPLE = (2048, 1 << 20), (1 << 22, 1 << 22)
"""The most outputs and products that each fit takes."""
_LEAST_CHECKS, _MOST_STEPS = 8, 400
"""A fit must get so many more inexact sums right than it has free numbers."""


@dataclass(frozen=True, eq=False)
class ApproximateMultiplier:
    """Tables are indexed by a's code and b's. They hold the products' values, and are None past 2^20 entries."""

    rule: str | None
    """What it does to its partial products, if that alone gives every sum."""
    table: Array | None
    """The entries that the sums settle with no rule assumed, and NaN for the others."""
    table_by_rule: Array | None
    """Every entry as the rule has it. This is None if the operands leave a part of the rule untested."""
    untested: int = 0
    """The number of the rule's terms that the operands do not test."""

    @property
    def settled(self) -> int:
        return 0 if self.table is None else int(np.count_nonzero(~np.isnan(self.table)))

    @property
    def whole_table(self) -> Array | None:
        """A table that a spec can use: it has no entry that neither the sums nor the rule give."""
        return self.table if self.table is not None and self.settled == self.table.size else self.table_by_rule

    @property
    def cause(self) -> str:
        untested = f", as far as these operands show ({self.untested} of the rule's terms are untested)"
        rule = f"it {self.rule}{untested * bool(self.untested)}" if self.rule else "it has its own table of products"
        return f"the multiplier is approximate: {rule}"

    @property
    def text(self) -> str:
        found = f"{self.cause}. That gives the measured sums"
        if self.table is None:
            return f"{found}. Its operands are too wide for a table, so model it as a PE of your own"
        if self.settled == self.table.size:
            return f"{found}. The data settles all {self.settled:,} entries of its table"
        rest = "are unknown" if self.table_by_rule is None else "were not measured, and only follow from that rule"
        counts = f"{self.settled:,} of its table's {self.table.size:,} entries"
        return f"{found}. The data settles {counts}; the other {self.table.size - self.settled:,} {rest}"

    def to_dict(self) -> dict[str, Any]:
        entries = None if self.table is None else self.table.size
        counts = {"entries": entries, "settled": self.settled, "untested": self.untested}
        return {"text": self.text, "rule": self.rule} | counts


class _Sums(NamedTuple):
    """The operands' bit patterns as (g, m, k) and (g, k, n), and how far each measured sum is from the exact one."""

    a: Array
    b: Array
    errors: Array
    starts_at_zero: bool

    @classmethod
    def of(cls, spec: Spec, evidence: Evidence) -> "_Sums":
        tensors = evidence.workload.tensors
        a, b = tensors["inputs"], tensors["weights"]
        names = ("start",) if spec.bias.position == "output" else ("start", "bias")
        loaded = sum((tensors[name].stored.astype(np.int64) for name in names if name in tensors), np.zeros((), int))
        exact = a.stored.astype(np.int64) @ b.stored.astype(np.int64) + loaded
        errors = tensors["accumulators"].stored.astype(np.int64) - exact
        left, right = (x.word.patterns(x.stored).astype(np.int64) for x in (a, b))
        return cls(left, right, errors, not loaded.any())


def linear_error(spec: Spec, evidence: Sequence[Evidence]) -> str | None:
    """Describe the sums if a zero point, an offset or a factor gives them all. Those would pass for a multiplier."""
    if not _have_plain_sums(spec, evidence):
        return None
    parts = []
    for one in evidence:
        a, b = (one.workload.tensors[side].stored.astype(np.int64) for side in ("inputs", "weights"))
        sums = a @ b, a.sum(2, keepdims=True), b.sum(1, keepdims=True), 1, _Sums.of(spec, one).errors
        parts.append(np.stack(np.broadcast_arrays(*sums), -1).reshape(-1, len(sums))[one.positions])
    terms, errors = np.concatenate(parts)[:, :-1], np.concatenate(parts)[:, -1]
    factors = np.rint(np.linalg.lstsq(terms, errors)[0]).astype(np.int64)
    if (terms @ factors != errors).any() or not errors.any() or len(np.unique(terms[:, 0])) < 2 * _LEAST_CHECKS:
        return None
    factors[0] += 1
    named = zip(factors.tolist(), ("·Σab", "·Σa", "·Σb", ""), strict=True)
    formula = "".join(f" {'−' if x < 0 else '+'} {abs(x)}{name}" for x, name in named if x).replace(" 1·", " ")
    return f"the chip gives {formula.lstrip(' +') or 0} in place of Σab, as with a zero point, an offset or a factor"


def approximate_multiplier(spec: Spec, evidence: Sequence[Evidence]) -> ApproximateMultiplier | None:
    """Return None unless inexact products, added exactly, account for the measured sums."""
    evidence = [one for one in evidence if one.count]
    if not _have_plain_sums(spec, evidence) or linear_error(spec, evidence):
        return None
    words = [evidence[0].workload.tensors[side].word for side in ("inputs", "weights")]
    rule = _rule(spec, evidence, words)
    table = by_rule = None
    if words[0].bits + words[1].bits <= MAX_INDEX_BITS:
        a, b = (np.arange(1 << word.bits) for word in words)
        exact, step = (
            np.outer(words[0].stored(a).astype(np.int64), words[1].stored(b)),
            2.0**-spec.fraction_bits.exact_product,
        )
        errors = _table_errors(_samples(spec, evidence, *_TABLE_SAMPLE), exact.shape, rule is not None)
        table = None if errors is None else (exact + errors) * step
        if rule is not None and not rule[1]:
            by_rule = (exact + _bits(a, words[0].bits) @ rule[0] @ _bits(b, words[1].bits).T) * step
    if rule is None:
        return None if table is None else ApproximateMultiplier(None, table, None)
    return ApproximateMultiplier(_described(rule[0], words), table, by_rule, rule[1])


def _have_plain_sums(spec: Spec, evidence: Sequence[Evidence]) -> bool:
    return any(one.count for one in evidence) and all(_has_plain_sums(spec, one) for one in evidence)


def _has_plain_sums(spec: Spec, evidence: Evidence) -> bool:
    tensors, point = evidence.workload.tensors, spec.fraction_bits.exact_product
    if "accumulators" not in tensors or any(
        name.endswith(("_zero_points", "_scales", "_shifts")) for name in tensors if name != "float64_scales"
    ):
        return False
    a, b, *registers = (tensors[name] for name in ("inputs", "weights", "accumulators", "start") if name in tensors)
    are_integers = all(x.word.format is None and x.stored.dtype != object for x in (a, b, *registers))
    return are_integers and a.word.bits + b.word.bits <= 36 and all(x.word.fraction_bits == point for x in registers)


def _samples(spec: Spec, evidence: Sequence[Evidence], outputs: int, products: int) -> list[_Sums]:
    return [_Sums.of(spec, one.sample(outputs // len(evidence), products // len(evidence))) for one in evidence]


def _bits(patterns: Array, count: int) -> Array:
    """A new last axis has each bit, and then a constant 1."""
    return np.asarray((patterns | 1 << count)[..., None] >> np.arange(count + 1) & 1, np.int8)


def _rule(spec: Spec, evidence: Sequence[Evidence], words: list[Word]) -> tuple[Array, int] | None:
    """Fit an error to each partial product. Return those, and how many of them the operands leave open."""
    samples, (a_bits, b_bits) = _samples(spec, evidence, *_RULE_SAMPLE), (word.bits for word in words)
    counts = [_bits(x.a[:, 0], a_bits).mT.astype(np.float32) @ _bits(x.b[..., 0], b_bits) for x in samples]
    terms = np.concatenate(counts).reshape(-1, (a_bits + 1) * (b_bits + 1)).astype(np.float64)
    errors = np.concatenate([x.errors.ravel() for x in samples])
    fitted, _, rank, _ = np.linalg.lstsq(terms, errors)
    weights = np.rint(fitted)
    is_checked = len(np.unique(terms, axis=0)) >= rank + 4 * _LEAST_CHECKS and np.count_nonzero(errors) >= _LEAST_CHECKS
    if not is_checked or (terms @ weights != errors).any():
        return None
    weights = weights.astype(np.int64).reshape(a_bits + 1, b_bits + 1)
    for one in evidence:
        whole = _Sums.of(spec, one)
        by_bit = np.moveaxis(_bits(whole.b, b_bits) @ weights.T, -1, 0)
        predicted = sum(((whole.a | 1 << a_bits) >> bit & 1) @ row for bit, row in enumerate(by_bit))
        if np.asarray(predicted != whole.errors).flat[one.positions].any():
            return None
    return weights, weights.size - int(rank)


def _described(errors: Array, words: list[Word]) -> str:
    exact = np.outer(*(word.stored(1 << np.arange(word.bits)).astype(np.int64) for word in words))
    changed, dropped = errors[:-1, :-1] != 0, errors[:-1, :-1] == -exact
    of_a, of_b, columns = dropped.all(axis=1), dropped.all(axis=0), np.add.outer(*map(np.arange, exact.shape))
    found = []
    if (changed != dropped).any():
        found.append(f"gives other weights to {changed.sum()} of its {exact.size} partial products")
    elif dropped.any() and (dropped == of_a[:, None] | of_b).all():
        cleared = (f"{_bit_names(bits)} of {name}" for name, bits in (("a", of_a), ("b", of_b)) if bits.any())
        found.append(f"reads {' and '.join(cleared)} as 0")
    elif dropped.any() and (dropped == (columns <= columns[dropped].max())).all():
        found.append(f"leaves out the partial products of its {columns[dropped].max() + 1} lowest columns")
    elif dropped.any():
        found.append(f"leaves out {dropped.sum()} of its {exact.size} partial products")
    if errors[:-1, -1].any() or errors[-1, :-1].any():
        found.append("adds terms that depend on one operand alone")
    elif errors[-1, -1]:
        found.append(f"adds {errors[-1, -1]} to each product")
    return ", and ".join(found)


def _bit_names(chosen: Array) -> str:
    bits = np.flatnonzero(chosen).tolist()
    if len(bits) > 2 and bits[-1] - bits[0] == len(bits) - 1:
        return f"bits {bits[0]} to {bits[-1]}"
    return f"bit{'s' * (len(bits) > 1)} {', '.join(map(str, bits))}"


def _table_errors(samples: list[_Sums], shape: tuple[int, ...], is_recognized: bool) -> Array | None:
    """Solve for each entry's error. Unless a rule has shown the multiplier to be at fault, the sums must show it."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsqr

    errors = np.concatenate([x.errors.ravel() for x in samples]).astype(np.float64)
    depths = np.concatenate([np.full(len(x.a), x.a.shape[2]) for x in samples])
    pairs = np.concatenate([(x.a[:, 0] * shape[1] + x.b[..., 0]).ravel() for x in samples])
    seen, columns, uses = np.unique(pairs, return_inverse=True, return_counts=True)
    table = np.full(shape, np.nan)
    if len(errors) < len(seen) and (not is_recognized or len(pairs) > 1 << 16):
        return table if is_recognized else None
    scales = uses**-0.5  # Columns of equal length let the solver converge in few steps.
    system = csr_array((scales[columns], columns, np.append(0, np.cumsum(depths))), (len(errors), len(seen)))

    def solved(sums: Array) -> Array:
        return np.asarray(lsqr(system, sums, atol=1e-14, btol=1e-14, conlim=0, iter_lim=_MOST_STEPS)[0] * scales)

    found = solved(errors)
    are_products = depths.max() == 1 and all(x.starts_at_zero for x in samples)
    checks = np.count_nonzero(errors) - (0 if are_products else np.count_nonzero(np.abs(found) > 1e-3))
    if np.abs(system @ (found / scales) - errors).max() > 1e-3 or not (is_recognized or checks >= _LEAST_CHECKS):
        return table if is_recognized else None
    # The sums settle an entry just if the solver gets it back from the sums of a random table.
    is_settled = np.abs(found - np.rint(found)) < 1e-3
    for probe in Dice("table").uniform(2, len(seen)):
        is_settled &= np.abs(solved(system @ (probe / scales)) - probe) < 1e-7
    table.flat[seen[is_settled]] = np.rint(found[is_settled])
    # Unsettled entries can absorb other errors, such as a bias for each of a few columns.
    return table if is_recognized or np.rint(found[is_settled]).any() else None
