"""Classifiers and causal language models from the Hugging Face hub, or from a folder that save_pretrained wrote."""

import copy
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hwsim.errors import FileError, ModelError, first_line, warn
from hwsim.frontend.isolation import muted
from hwsim.frontend.kinds import task_of
from hwsim.io.text import read_text
from hwsim.models.loaded import InputType, LoadedModel, import_transformers, load_image_processor
from hwsim.models.tokenizer import Tokenizer

__all__ = ["load_hugging_face", "task_of"]

MAX_JSON_BYTES = 256 << 20
MAX_LAYERS = 1024
MAX_LABELS = 1 << 20
MAX_UNSTORED_PARAMETERS = 1 << 24
MAX_UNSTORED_BUFFERS = 1 << 30
"""A model may hold so many numbers beyond two for each byte in its folder. Buffers are often not stored."""
_SETTINGS = ("*config.json", "tokenizer.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")
_COUNTS_LAYERS = re.compile(r"(.*[_ ])?(?<!per_)(layers?|blocks|depths?|repeats)|attention_types")
# These keys of a config choose among implementations, some of which transformers would download from a hub.
_SELECTS_CODE = re.compile(r".*_implementation(_internal)?|auto_map|fusion_config|kernel_config|use_\w*kernels")


class _Task(Enum):
    """A kind of model: the class that loads it, and what its checkpoint was trained to do."""

    IMAGES = "AutoModelForImageClassification", "classify images"
    TEXT = "AutoModelForSequenceClassification", "classify text"
    LANGUAGE = "AutoModelForCausalLM", "predict text"


def load_hugging_face(name: str, with_processor: bool = True) -> LoadedModel:
    """The model in float32 and eval mode. Code that comes with a checkpoint is never run."""
    if os.path.isdir(name):
        _check_folder(Path(name))
    with muted():
        transformers = import_transformers(name)
        with _no_progress_bars(transformers):
            config = _config(transformers, name)
            task = _task(transformers, name, config)
            _refuse_adapter(transformers, name)
            module = _module(transformers, name, config, task)
            preprocess = tokenizer = obstacle = None
            try:
                if task is not _Task.IMAGES:
                    tokenizer = _load_tokenizer(transformers, name, module)
                elif with_processor:
                    preprocess = load_image_processor(name, getattr(config, "num_channels", 3))
            except ModelError as error:
                obstacle = error
    if obstacle:  # Not fatal, or the arrays that the message asks for could never be run.
        warn(f"{name}: {obstacle}")
    if task is _Task.LANGUAGE:
        return LoadedModel(module, tokenizer=tokenizer)
    # Names that are not numbered from 0 cannot be matched with the outputs.
    are_numbered = sorted(config.id2label) == list(range(config.num_labels))
    class_names = tuple(str(config.id2label[i]) if are_numbered else f"LABEL_{i}" for i in range(config.num_labels))
    takes = InputType("float32", _image_shape(config)) if task is _Task.IMAGES and preprocess is None else None
    return LoadedModel(module, preprocess, class_names, tokenizer=tokenizer, takes=takes)


def _image_shape(config: Any) -> tuple[int | None, ...]:
    size = getattr(config, "image_size", None)
    return getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size))


@contextmanager
def _no_progress_bars(transformers: Any) -> Iterator[None]:
    switch = transformers.utils.logging
    were_shown = switch.is_progress_bar_enabled()
    switch.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            switch.enable_progress_bar()


def _config(transformers: Any, name: str) -> Any:
    with _loading(name):
        stated = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return type(stated).from_dict(_without_code(name, stated.to_dict()))


def _without_code(name: str, settings: Any) -> Any:
    """A config's settings without those that select code, in its sub-configs and single layers too."""
    if not isinstance(settings, dict):
        return settings
    if settings.get("quantization_config"):
        raise ModelError(
            f"{name} is quantized for another library, whose code its quantization_config would select; "
            "pass the float checkpoint, or load it yourself in file.py:function"
        )
    return {
        key: value if key == "label2id" else _without_code(name, value)
        for key, value in settings.items()
        if not _SELECTS_CODE.fullmatch(str(key)) and key != "quantization_config"
    }


def _refuse_adapter(transformers: Any, name: str) -> None:
    """With peft installed, the adapter's config would choose classes to import. Without it, the adapter is lost."""
    with _loading(name):
        adapter = transformers.utils.find_adapter_config_file(name)
    if adapter is not None:
        raise ModelError(f"{name} has a PEFT adapter; save it after merge_and_unload(), or load it in file.py:function")


def _task(transformers: Any, name: str, config: Any) -> _Task:
    """A family may have several kinds of model, and then the checkpoint says which it is."""
    is_for_text = any(one.endswith("ForSequenceClassification") for one in config.architectures or ())
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and not is_for_text:
        return _Task.IMAGES
    if is_for_text and type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return _Task.TEXT
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in causal and causal[type(config)].__name__ in (config.architectures or ()):
        return _Task.LANGUAGE
    raise ModelError(
        f"{name} is a {config.model_type} model, not an image classifier or a text classifier, nor a causal language "
        "model; build it in file.py:function"
    )


def _module(transformers: Any, name: str, config: Any, task: _Task) -> nn.Module:
    kind, purpose = task.value
    loader = getattr(transformers, kind)
    if task is _Task.TEXT:
        config.use_cache = False  # A decoder would return its cache, which is no tensor.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # The default, torch's fused attention, has no cap.
    with _loading(name):
        if os.path.isdir(name):
            with torch.device("meta"):
                _check_size(Path(name), loader.from_config(copy.deepcopy(config), trust_remote_code=False))
        module, report = loader.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
            output_loading_info=True,
            # Its own error for these only points to a log, which is silenced.
            ignore_mismatched_sizes=True,
        )
    # transformers fills in random weights, which would pass for a model with poor accuracy.
    untrained = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if untrained := {key for key in untrained if not key.endswith("num_batches_tracked")}:
        raise ModelError(f"{name} has no weights that fit {min(untrained)}; pass a checkpoint trained to {purpose}")
    if lost := _lost_weights(module, report["unexpected_keys"]):
        raise ModelError(f"{name} has the weight {min(lost)}, which the model of its config.json would leave unused")
    loaded: nn.Module = module.eval()
    return loaded


def _lost_weights(module: nn.Module, unused: Iterable[str]) -> list[str]:
    """The unused weights of further layers or of a known one. Heads for other tasks, such as a pooler, are no loss."""
    patterns = {re.sub(r"\d+", "#", key) for key, _ in module.named_parameters()}
    layers = tuple(f"{path}." for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d))
    return [key for key in unused if re.sub(r"\d+", "#", key) in patterns or key.startswith(layers)]


def _load_tokenizer(transformers: Any, name: str, module: Any) -> Tokenizer:
    advice = "save the tokenizer beside the model, or pass token ids as .npy or .npz data"
    try:
        _check_tokenizer_class(transformers, name, module.config)
        source = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"its tokenizer is missing or does not load; {advice}") from error
    # Without its files, transformers makes up a tokenizer that knows no words.
    if not source.get_vocab().keys() - set(source.all_special_tokens):
        raise ModelError(f"its tokenizer is missing; {advice}")
    return Tokenizer.from_transformers(source, _positions(module)).for_model(module.forward)


def _check_tokenizer_class(transformers: Any, name: str, config: Any) -> None:
    """transformers loads whichever of its classes the files name, even a model with the config's own kernels."""
    auto = transformers.models.auto.tokenization_auto
    for named in (auto.get_tokenizer_config(name).get("tokenizer_class"), getattr(config, "tokenizer_class", None)):
        for spelling in (named, named.removesuffix("Fast")) if named else ():
            found = auto.tokenizer_class_from_name(spelling)
            if found is not None and not issubclass(found, transformers.PreTrainedTokenizerBase):
                raise TypeError(f"{named} is not a tokenizer")


def _positions(module: Any) -> int | None:
    count: int | None = getattr(module.config, "max_position_embeddings", None)
    for name, table in module.named_modules():
        # RoBERTa and its kin number their positions from after the padding index.
        if count and name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(count - table.padding_idx - 1)
    return count


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn whatever transformers raises into one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        problem = f"cannot load {name}: {first_line(error)}"
        if "trust_remote_code" in str(error):
            problem = f"{name} needs code of its own, which is never run; build it in file.py:function"
        elif "not a valid model identifier" in str(error) and not os.path.isdir(name):
            problem = f"'{name}' is neither a folder nor a Hugging Face model that you have access to"
        raise ModelError(problem) from error


def _check_folder(folder: Path) -> None:
    """Refuse a config past our limits: transformers builds whatever it claims before it looks at the weights."""
    for file in (file for pattern in _SETTINGS for file in folder.glob(pattern)):
        if file.is_file() and file.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{file} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    file = folder / "config.json"
    try:
        numbers = list(_numbers("", json.loads(read_text(file, MAX_JSON_BYTES))))
    except (FileError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot load {file}: {first_line(error)}") from error
    numbers.append(("the sum of depths", sum(number for key, number in numbers if key == "depths")))
    for key, number in numbers:
        most = MAX_LABELS if key == "num_labels" else MAX_LAYERS if _COUNTS_LAYERS.fullmatch(key) else number
        if number > most:
            raise ModelError(f"{file}: {key} is past the limit of {most:,}")


def _numbers(key: str, value: object) -> Iterator[tuple[str, int]]:
    """Every integer in a document, with the nearest key above it."""
    if isinstance(value, int):
        yield key, value
    elif isinstance(value, dict | list) and key != "label2id":  # Its keys are class names.
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _numbers(inner, item)


def _check_size(folder: Path, outline: nn.Module) -> None:
    """`outline` is the model on the meta device."""
    stored = sum(file.stat().st_size for file in folder.iterdir() if file.is_file())
    if (count := sum(x.numel() for x in outline.parameters())) > 2 * stored + MAX_UNSTORED_PARAMETERS:
        raise ModelError(
            f"{folder}: its config.json claims {count:,} parameters, but its files have only {stored:,} bytes; "
            "are the weights missing?"
        )
    if (count := sum(x.numel() for x in outline.buffers())) > (most := 2 * stored + MAX_UNSTORED_BUFFERS):
        raise ModelError(f"{folder}: its config.json claims buffers of {count:,} numbers, past the limit of {most:,}")
