"""Turning labels as people write them, indices or names, into a model's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hwsim.errors import DataError, suggest

# Spreadsheets write 7 as 7.0 or 7,00. Three zeros are left out, since 1,000 and 1.000 may be a thousand.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2}|\.0{4,})?")
_SCIENTIFIC = re.compile(r"([0-9])(?:[.,]([0-9]+))?[eE]\+?0?([0-9])")


def label_text(value: object) -> str:
    """Spell a label from an array or from JSON as a table would."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()


def whole_number(text: str) -> int | None:
    text = unicodedata.normalize("NFKC", text)
    if match := _SCIENTIFIC.fullmatch(text):
        unit, decimals, exponent = match[1], match[2] or "", int(match[3])
        # 8.07E+02 is 807, but 1.23E+03 may have lost a digit.
        is_exact = len(decimals) >= exponent and not decimals[exponent:].strip("0")
        return int(unit + decimals[:exponent]) if is_exact else None
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


class ClassLookup:
    """Reads the labels of one data set. `texts` are all of them, which tell how numbers are meant."""

    def __init__(self, class_names: Sequence[str] | None, texts: Iterable[str] = ()) -> None:
        self._names = class_names
        self._exact: dict[str, set[int]] = defaultdict(set)
        self._loose: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(class_names or ()):
            self._exact[name].add(index)
            self._loose[_fold(name)].add(index)
            # ImageNet's names are lists, such as "tench, Tinca tinca".
            for synonym in name.split(","):
                self._synonyms[_fold(synonym)].add(index)
        # A model trained on folders 1, 10, 2, ... has those as its class names, in that order.
        distinct = set(texts)
        self._numbers_are_names = bool(distinct) and distinct <= self._exact.keys()

    def knows(self, text: str) -> bool:
        """Whether the text is a number or a class name, be it out of range or ambiguous."""
        return whole_number(text) is not None or bool(self._named(text))

    def index(self, text: str, where: str) -> int:
        """The class that a label stands for. `where` starts the message if there is none."""
        number = whole_number(text)
        if number is not None and not self._numbers_are_names:
            return self.checked(number, where)
        matches = sorted(self._named(text))
        if len(matches) == 1:
            return matches[0]
        shown = repr(text[:60])
        if matches:
            choices = " or ".join(map(str, matches[:5]))
            raise DataError(f"{where}: {shown} names several classes; give the index, {choices}")
        if self._names is None:
            raise DataError(f"{where}: {shown} is not a class index, and the model has no class names")
        hint = suggest(text, (synonym.strip() for name in self._names for synonym in name.split(",")))
        raise DataError(f"{where}: {shown} is neither a class index nor one of the model's classes; {hint}")

    def checked(self, index: int, where: str) -> int:
        if index < 0:
            raise DataError(f"{where}: the class index {index} is negative")
        if self._names is not None and index >= len(self._names):
            last = len(self._names) - 1
            raise DataError(f"{where}: the class index {index} is outside the model's 0 to {last}")
        return index

    def _named(self, text: str) -> set[int]:
        folded = _fold(text)
        return self._exact.get(text) or self._loose.get(folded) or self._synonyms.get(folded, set())


def _fold(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold().replace("’", "'")
    return " ".join(re.findall(r"[^\s_,]+", re.sub(r"(?<=\w)-(?=\w)", " ", plain)))
