"""The kinds of Hugging Face model: which class loads each, what it reads, and what its task's metric must know."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hwsim.errors import ModelError, first_line

# Takes the name of one of a model's JSON files, and returns its contents or None.
Stored = Callable[[str], Any]


@dataclass(frozen=True)
class Kind:
    task: str
    """The task "features" stands for every task that has no metric but the SQNR."""
    reads: Literal["images", "text", "audio"]
    loader: str
    """The name of the transformers class that loads it."""
    purpose: str

    def classes(self, transformers: Any) -> set[str]:
        """The names of the model classes that the loader chooses among."""
        names = getattr(transformers, self.loader)._model_mapping._model_mapping.values()
        return {name for entry in names for name in ((entry,) if isinstance(entry, str) else entry)}


IMAGE_CLASSIFIER = Kind("classification", "images", "AutoModelForImageClassification", "classify images")
KINDS = (
    IMAGE_CLASSIFIER,
    Kind("classification", "text", "AutoModelForSequenceClassification", "classify text"),
    Kind("classification", "audio", "AutoModelForAudioClassification", "classify audio"),
    Kind("language", "text", "AutoModelForCausalLM", "predict text"),
    Kind("text2text", "text", "AutoModelForSeq2SeqLM", "turn text into text"),
    Kind("speech", "audio", "AutoModelForSpeechSeq2Seq", "transcribe speech"),
    Kind("image2text", "images", "AutoModelForImageTextToText", "read or describe images"),
    Kind("ctc", "audio", "AutoModelForCTC", "transcribe speech"),
    Kind("detection", "images", "AutoModelForObjectDetection", "detect objects"),
    Kind("segmentation", "images", "AutoModelForSemanticSegmentation", "segment images"),
    Kind("tokens", "text", "AutoModelForTokenClassification", "tag words"),
    Kind("features", "text", "AutoModelForQuestionAnswering", "answer questions"),
    Kind("features", "text", "AutoModelForMaskedLM", "fill in masks"),
    Kind("features", "images", "AutoModelForDepthEstimation", "estimate depth"),
    Kind("embedding", "text", "AutoModel", "embed its inputs"),
)
WRITERS = ("text2text", "speech", "image2text")
"""The tasks in which an encoder-decoder writes a text for each sample."""
_TRANSLATORS = ("marian", "m2m_100", "fsmt", "nllb-moe")
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


def kind_of(transformers: Any, class_names: Sequence[str]) -> Kind | None:
    return next((kind for name in class_names for kind in KINDS if name in kind.classes(transformers)), None)


def task_of(module: Any, download: bool = False) -> dict[str, Any] | None:
    """What a transformers model does, as a program's metadata keeps it. None for any other model.

    Some facts are in files beside the weights. Unless `download`, only files on this machine are read.
    """
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return None
    kind = kind_of(transformers, [each.__name__ for each in type(module).__mro__])
    if kind is None:
        return None
    stored = partial(stored_json, module.name_or_path, download=download)
    details = _DETAILS[kind.task](module, stored) if kind.task in _DETAILS else {}
    return None if details is None else {"kind": kind.task, **details}


def _generator(module: Any, stored: Stored) -> dict[str, Any] | None:
    if not module.config.is_encoder_decoder:
        return None
    return {"metric": "bleu"} if module.config.model_type in _TRANSLATORS else {}


def _segmentation(module: Any, stored: Stored) -> dict[str, Any] | None:
    """Some models are trained on masks whose 0 is "unlabelled", so that a mask's 1 is their class 0."""
    settings = stored("preprocessor_config.json") or {}
    return {"reduce_labels": True} if settings.get("do_reduce_labels") or settings.get("reduce_labels") else {}


def _detection(module: Any, stored: Stored) -> dict[str, Any] | None:
    """DETR's head has one more output than there are classes, for "no object". Its successors score each class."""
    if not hasattr(module.config, "num_queries") and not hasattr(module.config, "num_detection_tokens"):
        return None  # A text detector gives a map, and no boxes.
    head = [weight for name, weight in module.named_parameters() if name.startswith("class_labels_classifier.")]
    return {"scores": "softmax" if head and len(head[-1]) == module.config.num_labels + 1 else "sigmoid"}


def _ctc(module: Any, stored: Stored) -> dict[str, Any] | None:
    ids = stored("vocab.json")
    if not isinstance(ids, dict) or not all(isinstance(index, int) for index in ids.values()):
        return None
    settings = stored("tokenizer_config.json") or {}
    tokens = {index: token for token, index in ids.items()}
    space = settings.get("word_delimiter_token") or "|"
    return {
        "vocabulary": [tokens.get(index, "") for index in range(module.config.vocab_size)],
        "blank": module.config.pad_token_id,
        "space": space["content"] if isinstance(space, dict) else space,
    }


def _embedding(module: Any, stored: Stored) -> dict[str, Any] | None:
    """A sentence-transformers model states its pooling. Any further step would change the cosines, but Normalize."""
    steps = {step["type"].rpartition(".")[2]: step for step in stored("modules.json") or ()}
    if steps.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
        return {"kind": "features"}
    settings = stored(f"{steps['Pooling']['path']}/config.json") or {}
    modes = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    pooling = _POOLINGS.get(str(settings.get("pooling_mode") or "+".join(modes)))
    return {"pooling": pooling} if pooling else {"kind": "features"}


_DETAILS = {
    **dict.fromkeys(WRITERS, _generator),
    "ctc": _ctc,
    "detection": _detection,
    "segmentation": _segmentation,
    "embedding": _embedding,
}


def stored_json(name: str, file: str, download: bool = False) -> Any:
    """A JSON file of a model's folder or hub repository, or None if it has none."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, local_files_only=not download) if name else None
    except (OSError, ValueError):
        return None
    try:
        return path and json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot load {path}: {first_line(error)}") from error
