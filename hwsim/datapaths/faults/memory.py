"""A tensor as it comes out of a memory that has faults, and perhaps check bits."""

from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array, bit_patterns, pattern_dtype
from hwsim.arith.random import hashed_at, rare_events, stream_key
from hwsim.errors import OperandError
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.formats.spans import element_of
from hwsim.reference.faults import check_columns, check_word, read_word
from hwsim.spec import Spec
from hwsim.spec.faults import Code, Fault, Kind, Site


def as_stored(patterns: Array, fmt: Format) -> Array:
    """Bit patterns as a `QTensor` holds them. A narrow integer format then has its least number too."""
    if not isinstance(element := element_of(fmt), IntegerFormat):
        return bit_patterns(patterns, element.bits)
    dtype, spare = fmt.to_storage(np.zeros(0, np.int64)).dtype, 64 - element.bits
    wide = patterns.astype(np.int64)
    return np.asarray(wide << spare >> spare if element.signed else wide).astype(dtype)


def holding(x: QTensor, stored: Array, fmt: Format) -> QTensor:
    return QTensor.from_storage(stored, fmt, x.scale, x.zero_point, x.block, x.tensor_scale)


def zero_of(x: QTensor) -> Array:
    """The stored form of the value 0, or of the nearest to it. It broadcasts against the tensor."""
    if isinstance(fmt := element_of(x.format), IntegerFormat):
        return x.spread(x.zero_point)
    return np.asarray(fmt.encode(np.zeros((1,) * x.ndim)))


def read(
    spec: Spec, memory: Site, x: QTensor, fmt: Format, keys: Array, is_fast: bool, first: int | None = None
) -> QTensor:
    """x from a memory of `fmt` codes. It is cut into as many runs as there are keys, each with its own draws.

    Addresses count x's values in C order. With `first`, x is the part of a larger memory that starts there.
    """
    faults, width = [fault for fault in spec.fault_list if fault.site is memory], element_of(fmt).bits
    if not faults or not x.stored.size:
        return x
    for fault in faults:
        if misfit := fault.misfit(width, f"a value in {memory}"):
            raise OperandError(misfit)
        if first is None and (fault.address or 0) >= x.stored.size:
            raise OperandError(
                f"{memory} holds {x.stored.size:,} values here, so there is no address {fault.address}; "
                "in a network, name the fault's layer"
            )
    written = bit_patterns(x.stored, width).reshape(len(keys), -1)
    found = _damaged(written, width, faults, keys, first or 0, "data")
    if getattr(spec.protection, memory) is None:
        return holding(x, as_stored(found.reshape(x.shape), fmt), fmt)
    found, is_lost = (_corrected if is_fast else _corrected_slowly)(spec, memory, width, written, found, keys)
    stored = as_stored(found.reshape(x.shape), fmt)
    return holding(x, np.where(is_lost.reshape(x.shape), zero_of(x).astype(stored.dtype), stored), fmt)


def _damaged(written: Array, width: int, faults: Sequence[Fault], keys: Array, first: int, what: str) -> Array:
    """A stuck cell also holds against a flip."""
    found = np.array(written, order="C")
    cells = found.reshape(-1)
    for number, fault in sorted(enumerate(faults), key=lambda pair: pair[1].kind is not Kind.FLIP):
        for bit in fault.bits(width):
            at: Array | slice = slice(None)
            if fault.rate is not None:
                streams = hashed_at(stream_key(what, number, bit), keys)
                runs, places = rare_events(streams, found.shape[1], fault.rate_of(bit))
                at = runs * found.shape[1] + places
            elif fault.address is not None:
                at = slice(max(fault.address - first, 0), max(fault.address - first + 1, 0))
            one, held = found.dtype.type(1 << bit), cells[at]
            cells[at] = (
                held ^ one if fault.kind is Kind.FLIP else held | one if fault.kind is Kind.STUCK_1 else held & ~one
            )
    return found


def _in_words(patterns: Array, size: int) -> Array:
    return np.pad(patterns, [(0, 0), (0, -patterns.shape[1] % size)]).reshape(len(patterns), -1, size)


def _check_faults(spec: Spec, memory: Site) -> list[Fault]:
    """Check bits lie in the same memory, and so fail at its rate; under a list of rates, at the top bit's."""
    rated = (x for x in spec.fault_list if x.site is memory and x.rate is not None and x.bit is None)
    return [fault.model_copy(update={"rate": (fault.rate or ())[-1:]}) for fault in rated]


def _corrected(spec: Spec, memory: Site, width: int, written: Array, found: Array, keys: Array) -> tuple[Array, Array]:
    """The patterns after correction, and where a word has an error that is found and not corrected."""
    protection, length = spec.protection, written.shape[1]
    code, count, covered = (
        getattr(protection, memory),
        protection.check_bits(memory, width),
        protection.covered_bits(width),
    )
    columns = np.array(check_columns(code, count, protection.word * covered), np.uint16).reshape(-1, covered)

    def checks(words: Array) -> Array:
        total = np.zeros(words.shape[:-1], np.uint16)
        for bit, column in enumerate(columns.T, width - covered):
            total ^= np.bitwise_xor.reduce((words >> bit & 1).astype(np.uint16) * column, -1)
        return total

    before, words = (_in_words(x, protection.word) for x in (written, found))
    errors, faults = before ^ words, _check_faults(spec, memory)
    # The code is linear, so only a stuck check bit depends on what was written.
    has_stuck = any(fault.kind is not Kind.FLIP for fault in faults)
    stored = checks(before) if has_stuck else np.zeros(words.shape[:2], np.uint16)
    syndromes = stored ^ _damaged(stored, count, faults, keys, 0, "check")
    is_hit = errors.any(-1)
    syndromes[is_hit] ^= checks(errors[is_hit])
    is_lost = syndromes != 0
    if code is Code.SECDED:
        wrong_bit = np.full(1 << count, -1)
        wrong_bit[columns.ravel()] = np.arange(columns.size)
        at = np.nonzero(is_lost)
        is_in_data = (wrong := wrong_bit[syndromes[at]]) >= 0
        value, bit = np.divmod(wrong[is_in_data], covered)
        words[(*(x[is_in_data] for x in at), value)] ^= (1 << bit + width - covered).astype(words.dtype)
        is_lost[at] = ~is_in_data & (np.bitwise_count(syndromes[at]) > 1)
    return words.reshape(len(words), -1)[:, :length], is_lost.repeat(protection.word, 1)[:, :length]


def _corrected_slowly(
    spec: Spec, memory: Site, width: int, written: Array, found: Array, keys: Array
) -> tuple[Array, Array]:
    size, length = spec.protection.word, written.shape[1]
    before, words = (_in_words(x, size).tolist() for x in (written, found))
    stored = np.array([[check_word(spec, memory, width, word) for word in run] for run in before], np.uint16)
    checks = _damaged(stored, spec.protection.check_bits(memory, width), _check_faults(spec, memory), keys, 0, "check")
    pairs = zip(words, checks.tolist(), strict=True)
    outcomes = [[read_word(spec, memory, width, *word) for word in zip(*run, strict=True)] for run in pairs]
    patterns = np.array([[x for word in run for x in word or [0] * size] for run in outcomes], pattern_dtype(width))
    is_lost = np.array([[word is None for word in run] for run in outcomes]).repeat(size, 1)
    return patterns[:, :length], is_lost[:, :length]
