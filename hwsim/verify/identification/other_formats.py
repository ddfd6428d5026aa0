"""Whether a bench's bits make more sense in other formats, or at another width, than the spec says."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import signed_width
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.words import Word

COMMON_FORMATS = (
    *("int4", "uint4", "fp4_e2m1", "fp6_e2m3", "fp6_e3m2"),
    *("int8", "uint8", "fp8_e4m3", "fp8_e5m2", "e4m3_ieee", "fp8_e4m3fnuz", "fp8_e5m2fnuz"),
    *("int16", "uint16", "fp16", "bf16", "tf32", "int32", "fp32"),
)
"""The formats that a message may suggest, the narrowest first."""
_KEYS = ("inputs.format", "weights.format", "accumulator.format")
_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS = 1024, 100_000
_NEAR, _LEAST_FAR, _USUAL_SHARE = 2.0**-5, 8, 0.1


def _float_sums(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((a[:, 0] * b[..., 0]).sum(axis=1))


def flags_for_other_formats(evidence: Evidence) -> str | None:
    """Return the flags under which most of the results that are far from a @ b + c come near to it, if there are any.

    Integer formats are not set against each other, since the search does that.
    """
    if evidence.in_values or not evidence.count or "accumulators" not in evidence.workload.tensors:
        return None
    tensors = evidence.sample(_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS).workload.tensors
    a, b, d = (tensors[name] for name in ("inputs", "weights", "accumulators"))
    registers, own = [x for x in (d, tensors.get("start")) if x], (a.word, b.word, d.word)

    def far(words: tuple[Word, ...]) -> int:
        sums = _float_sums(_values(a, words[0]), _values(b, words[1]))
        measured, *start = (_values(x, words[2]).ravel() for x in registers)
        with np.errstate(all="ignore"):
            sums += start[0] if start else 0
            if (fmt := words[2].format) is not None:
                sums = np.where(np.abs(sums) > fmt.max_value, sums * np.inf, sums)
            is_near = (np.abs(sums - measured) <= _NEAR * np.abs(measured)) & np.isfinite(measured)
        return int(np.count_nonzero(~(is_near | (sums == measured) | (np.isnan(sums) & np.isnan(measured)))))

    if (before := far(own)) < _LEAST_FAR:
        return None
    rivals = [
        words
        for words in product(_as_wide_as(a.word), _as_wide_as(b.word), _register_words(registers))
        if len({word.format is None for word in words}) == 1 and (words[0].format or d.word.format)
    ]
    best = min(rivals, key=lambda words: (far(words), len({*words[:2]})), default=own)
    if far(best) > min(before / 4, len(d.stored) / 2):
        return None
    if (best[2].format is None) == (d.word.format is None):
        return " ".join(f"--set {key}={new}" for key, new, old in zip(_KEYS, best, own, strict=True) if new != old)
    settings = (f"--set {key}={new}" for key, new in zip(_KEYS, best[: 3 if best[2].format else 2], strict=False))
    return f"--hw {'fp16' if best[2].format else 'int8'} {' '.join(settings)}"


def _values(signal: Signal, word: Word) -> Array:
    if word == signal.word:
        return signal.values
    return word.values(word.stored(word.patterns(signal.stored)))


def _as_wide_as(word: Word) -> list[Word]:
    return [word, *(other for other in map(Word.named, COMMON_FORMATS) if other.bits == word.bits and other != word)]


def _register_words(registers: list[Signal]) -> Iterator[Word]:
    low, high = min(int(x.stored.min()) for x in registers), max(int(x.stored.max()) for x in registers)
    bits = signed_width(low, high) if low < 0 else high.bit_length()
    yield registers[0].word
    yield from map(Word.named, ("fp16", "bf16") if bits <= 16 else ("fp32",) if bits <= 32 else ())
    yield Word(max(bits, 2))


def register_width(evidence: Evidence) -> int | None:
    """Unsigned numbers may be the patterns of a register whose width the spec does not have yet. Return that width.

    They are taken as such if no result is negative, although many sums are, and those results have the top bit set.
    """
    tensors = evidence.workload.tensors
    if not evidence.count or "accumulators" not in tensors or tensors["accumulators"].word.format is not None:
        return None
    registers = [tensors[name].stored for name in ("accumulators", "start") if name in tensors]
    if min(x.min() for x in registers) < 0:
        return None
    bits = max(max(int(x.max()) for x in registers).bit_length(), 2)
    sample = evidence.sample(_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS).workload.tensors
    is_negative = _float_sums(sample["inputs"].values, sample["weights"].values) < 0
    has_top_bit = (sample["accumulators"].stored >= 1 << bits - 1).ravel()
    # A ReLU leaves no negative result either, but its results are large only where the sums are positive.
    return bits if np.mean(is_negative & has_top_bit) >= _USUAL_SHARE else None
