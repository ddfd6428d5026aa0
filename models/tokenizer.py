"""Turning text into a model's input tensors, by rules that are plain data."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import HwsimError, ModelError, first_line, needing_extra

Tokens = dict[str, NDArray[Any]]
_ENCODING_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_PROBES = (("A naïve <b>café</b>, 12.5 km away!",), ("Isn't it  ODD?", "It is."))


@contextmanager
def _blaming_the_tokenizer() -> Iterator[None]:
    try:
        yield
    except HwsimError:
        raise
    except BaseException as error:  # The library has no class of its own for errors, and its panics are no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"the model's tokenizer is damaged, or cannot take this text: {first_line(error)}") from error


@dataclass(frozen=True)
class Tokenizer:
    """`definition` is the text of a tokenizer.json. `context` is the most tokens in a sample, if there is a limit."""

    definition: str = field(repr=False)
    input_names: tuple[str, ...] = ("input_ids", "attention_mask")
    context: int | None = None
    pad_id: int = 0
    truncation_side: str = "right"
    bos_id: int | None = None
    eos_id: int | None = None
    chat: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    """The `chat_template`, and the special tokens that it may name."""

    @classmethod
    @_blaming_the_tokenizer()
    def from_transformers(cls, source: Any, positions: int | None = None) -> Self:
        """A copy of a Hugging Face tokenizer, checked on probe texts, for a model with this many positions."""
        names = tuple(source.model_input_names)
        if not hasattr(source, "backend_tokenizer") or not set(names) <= _ENCODING_FIELDS.keys():
            raise ModelError(f"{type(source).__name__} cannot be stored as a tokenizer.json")
        # transformers writes "no limit" as 1e30.
        context = min((int(n) for n in (source.model_max_length, positions) if n and 0 < n < 1 << 31), default=None)
        copy = cls(source.backend_tokenizer.to_str(), names, context, source.pad_token_id or 0, source.truncation_side)
        copy = replace(copy, bos_id=source.bos_token_id, eos_id=source.eos_token_id)
        template = getattr(source, "chat_template", None)
        if template := template.get("default") if isinstance(template, dict) else template:
            copy = replace(copy, chat={**source.special_tokens_map, "chat_template": template})
        for texts in _PROBES:
            expected, (found, _) = source(*texts, truncation=bool(context), max_length=context), copy.encode(*texts)
            if any(found[name].tolist() != expected.get(name) for name in names):
                raise ModelError(f"{type(source).__name__} has steps that its tokenizer.json does not hold")
        return copy

    def for_model(self, forward: Callable[..., Any]) -> Self:
        """Keep only the tensors that `forward` names: DistilBERT has BERT's tokenizer, but no token types."""
        named = inspect.signature(forward).parameters
        if "input_ids" not in named:
            raise ModelError("a model that takes text needs an argument called input_ids")
        return replace(self, input_names=tuple(name for name in self.input_names if name in named))

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self) | {"input_names": list(self.input_names)}
        return {key: value for key, value in settings.items() if key != "chat" or value}

    @classmethod
    @_blaming_the_tokenizer()
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{**settings, "input_names": tuple(settings["input_names"])})

    @_blaming_the_tokenizer()
    def ids(self, text: str) -> NDArray[np.int32]:
        """The text's tokens alone: no special tokens are added, and nothing is cut."""
        return np.array(self._whole.encode(text, add_special_tokens=False).ids, np.int32)

    def prompt_ids(self, text: str) -> NDArray[np.int32]:
        """The text's tokens after the special ones that start a sequence."""
        return np.concatenate([self.start_ids, self.ids(text)])

    def chat_text(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """A conversation in the model's chat template, which transformers fills in inside Jinja's sandbox."""
        if not self.chat:
            raise ModelError("the model's tokenizer has no chat template; give it a plain prompt")
        with needing_extra("hf", "a chat template", ModelError):
            render = importlib.import_module("transformers.utils.chat_template_utils").render_jinja_template
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return str(render([list(messages)], **ending, **self.chat)[0][0])
        except Exception as error:  # A template may raise anything.
            raise ModelError(f"the model's chat template fails: {first_line(error)}") from error

    def text(self, ids: NDArray[Any], special_tokens: bool = False) -> str:
        return str(self._whole.decode(ids.tolist(), skip_special_tokens=not special_tokens))

    @cached_property
    @_blaming_the_tokenizer()
    def start_ids(self) -> NDArray[np.int32]:
        """The special tokens that go before a text, if any."""
        encoding = self._whole.encode(_PROBES[0][0])
        return np.array(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)], np.int32)

    @_blaming_the_tokenizer()
    def encode(self, *texts: str) -> tuple[Tokens, bool]:
        """One sample's tensors, from a text or a pair, and whether it was cut to fit the context."""
        parts = [self._whole.encode(text, add_special_tokens=False) for text in texts]
        lengths = [len(part) for part in parts]
        whole = sum(lengths) + self._whole.num_special_tokens_to_add(len(parts) == 2)
        if self.context is not None:
            # The library pairs every leftover piece of one text with every one of the other, so leave it few.
            for part, length in zip(parts, lengths, strict=True):
                part.truncate(self.context + (length > min(lengths)), direction=self.truncation_side)
        encoding = self._cutting.post_process(*parts)
        tokens = {name: np.array(getattr(encoding, _ENCODING_FIELDS[name]), np.int32) for name in self.input_names}
        return tokens, len(encoding) < whole

    @_blaming_the_tokenizer()
    def tokens_at(self, text: str, places: Sequence[int]) -> list[int | None]:
        """For each place in the text, the number of the token that holds it, or None if `encode` leaves it out."""
        encoding = self._cutting.encode(text)
        return [encoding.char_to_token(place) for place in places]

    def padded(self, texts: Sequence[str | tuple[str, str]]) -> Tokens:
        """One batch, padded on the right."""
        samples = [self.encode(*((text,) if isinstance(text, str) else text))[0] for text in texts]
        shape = len(samples), max(len(sample["input_ids"]) for sample in samples)
        batch = {name: np.full(shape, self.pad_id * (name == "input_ids"), np.int64) for name in self.input_names}
        for row, sample in enumerate(samples):
            for name, values in sample.items():
                batch[name][row, : len(values)] = values
        return batch

    @cached_property
    def _whole(self) -> Any:
        return self._built()

    @cached_property
    def _cutting(self) -> Any:
        backend = self._built()
        if self.context is not None:
            backend.enable_truncation(self.context, direction=self.truncation_side)
        return backend

    def _built(self) -> Any:
        with needing_extra("hf", "reading text", ModelError):
            tokenizers = importlib.import_module("tokenizers")
        with _blaming_the_tokenizer():
            backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()
        return backend
