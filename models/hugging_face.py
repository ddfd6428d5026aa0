"""Classifiers and causal language models from the Hugging Face hub, or from a folder that save_pretrained wrote."""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hwsim.errors import ModelError, first_line, needing_extra, warn
from hwsim.frontend.isolation import muted
from hwsim.models.config_limits import check_folder, check_size
from hwsim.models.loaded import LoadedModel
from hwsim.models.preprocess import Preprocess, Preprocessor
from hwsim.models.processors import ImageProcessor
from hwsim.models.recipes import InputType
from hwsim.models.tokenizer import Tokenizer

# These keys of a config choose among implementations, some of which transformers would download from a hub.
_SELECTS_CODE = re.compile(r".*_implementation(_internal)?|auto_map|fusion_config|kernel_config|use_\w*kernels")


class _Task(Enum):
    """The class that loads it, and what its checkpoint was trained to do."""

    IMAGES = "AutoModelForImageClassification", "classify images"
    TEXT = "AutoModelForSequenceClassification", "classify text"
    LANGUAGE = "AutoModelForCausalLM", "predict text"


def load_hugging_face(name: str, with_processor: bool = True) -> LoadedModel:
    """The model in float32 and eval mode. Code that comes with a checkpoint is never run."""
    if os.path.isdir(name):
        check_folder(Path(name))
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
                    tokenizer = load_tokenizer(transformers, name, module)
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


def import_transformers(needed_by: str) -> Any:
    with needing_extra("hf", needed_by, ModelError):
        import transformers
    return transformers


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
    try:
        stated = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return type(stated).from_dict(_without_code(name, stated.to_dict()))
    except ModelError:
        raise
    except Exception as error:
        raise _not_loaded(name, error) from error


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
    try:
        adapter = transformers.utils.find_adapter_config_file(name)
    except Exception as error:
        raise _not_loaded(name, error) from error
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
    try:
        if os.path.isdir(name):
            with torch.device("meta"):
                check_size(Path(name), loader.from_config(copy.deepcopy(config), trust_remote_code=False))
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
    except ModelError:
        raise
    except Exception as error:
        raise _not_loaded(name, error) from error
    # transformers fills in random weights, which would pass for a model with poor accuracy.
    untrained = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if untrained := {key for key in untrained if not key.endswith("num_batches_tracked")}:
        raise ModelError(f"{name} has no weights that fit {min(untrained)}; pass a checkpoint trained to {purpose}")
    if lost := _lost_weights(module, report["unexpected_keys"]):
        raise ModelError(f"{name} has the weight {min(lost)}, which the model of its config.json would leave unused")
    loaded: nn.Module = module.eval()
    return loaded


def _lost_weights(module: nn.Module, unused: Iterable[str]) -> list[str]:
    """Further layers, or further tensors of a layer. Heads for other tasks, such as a pooler, are no loss."""
    patterns = {re.sub(r"\d+", "#", key) for key, _ in module.named_parameters()}
    layers = tuple(f"{path}." for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d))
    return [key for key in unused if re.sub(r"\d+", "#", key) in patterns or key.startswith(layers)]


def load_image_processor(name: str, channels: int = 3) -> Preprocessor:
    """From a model or a preprocessor_config.json. Where settings give the same pixels, they are returned instead."""
    with muted():
        transformers = import_transformers(name)
        try:
            # The other backend resizes with torchvision, which gives other pixels.
            source = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)
        except Exception as error:
            raise ModelError(
                "its image processor (preprocessor_config.json) is missing or does not load; "
                "give --preprocess, or pass the model's inputs as .npy or .npz data"
            ) from error
        with suppress(ModelError):
            return Preprocess.from_processor(source, channels)
    return ImageProcessor(source, channels)


def load_tokenizer(transformers: Any, name: str, module: Any) -> Tokenizer:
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


def _not_loaded(name: str, error: Exception) -> ModelError:
    if "trust_remote_code" in str(error):
        return ModelError(f"{name} needs code of its own, which is never run; build it in file.py:function")
    if "not a valid model identifier" in str(error) and not os.path.isdir(name):
        return ModelError(f"'{name}' is neither a folder nor a Hugging Face model that you have access to")
    return ModelError(f"cannot load {name}: {first_line(error)}")
