"""Models from the Hugging Face hub, or from a folder that save_pretrained wrote."""

import copy
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hwsim.errors import FileError, ModelError, first_line, warn
from hwsim.frontend.isolation import muted
from hwsim.frontend.kinds import IMAGE_CLASSIFIER, WRITERS, Kind, kind_of, stored_json, task_of
from hwsim.io.text import read_text
from hwsim.models.audio import AudioFeatures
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
# Weights that only training uses, and the pooler of an encoder whose tokens go to a decoder.
_NEVER_USED = re.compile(r"(num_batches_tracked|masked_spec_embed)$|^encoder\.pooler\.")
_READS = {"pixel_values": "images", "input_values": "audio", "input_features": "audio"}
_WITH_CLASSES = ("classification", "detection", "segmentation", "tokens")
_TIMM_RESNETS = {
    **{"resnet18": ("basic", [2, 2, 2, 2]), "resnet34": ("basic", [3, 4, 6, 3])},
    **{"resnet50": ("bottleneck", [3, 4, 6, 3]), "resnet101": ("bottleneck", [3, 4, 23, 3])},
}
# timm's names for the layers of a backbone, and those of the same layers in transformers' ResNet.
_TIMM_LAYERS = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"} | {
    f"layer{stage + 1}.{block}.{theirs}": f"encoder.stages.{stage}.layers.{block}.{ours}"
    for stage, blocks in enumerate(_TIMM_RESNETS["resnet101"][1])
    for block in range(blocks)
    for theirs, ours in (
        *((f"conv{n + 1}", f"layer.{n}.convolution") for n in range(3)),
        *((f"bn{n + 1}", f"layer.{n}.normalization") for n in range(3)),
        *(("downsample.0", "shortcut.convolution"), ("downsample.1", "shortcut.normalization")),
    )
}


def load_hugging_face(name: str, with_processor: bool = True) -> LoadedModel:
    """The model in eval mode, and in float32 unless torchao quantized it. A checkpoint's own code is never run."""
    if os.path.isdir(name):
        _check_folder(Path(name))
    with muted():
        transformers = import_transformers(name)
        with _no_progress_bars(transformers):
            config = _config(transformers, name)
            kind = _kind(transformers, name, config)
            _refuse_adapter(transformers, name)
            module = _module(transformers, name, config, kind)
            model, obstacle = LoadedModel(module, task=task_of(module, download=True)), None
            reads = _READS.get(str(module.main_input_name), "text") if kind.task == "embedding" else kind.reads
            try:
                if reads == "audio":
                    model = replace(model, audio=_load_audio_features(transformers, name))
                if reads == "text" or kind.task in WRITERS:
                    model = replace(model, tokenizer=_load_tokenizer(transformers, name, module, kind))
                if reads == "images" and with_processor:
                    model = replace(model, preprocess=load_image_processor(name, getattr(config, "num_channels", 3)))
            except ModelError as error:
                obstacle = error
    if obstacle:  # Not fatal, or the arrays that the message asks for could never be run.
        warn(f"{name}: {obstacle}")
    if model.task and "pooling" in model.task and hasattr(module, "pooler"):
        module.add_module("pooler", None)  # sentence-transformers pools the tokens itself.
    takes = InputType("float32", _image_shape(config)) if reads == "images" and model.preprocess is None else None
    return replace(model, class_names=class_names_of(config) if kind.task in _WITH_CLASSES else None, takes=takes)


def class_names_of(config: Any) -> tuple[str, ...]:
    # Names that are not numbered from 0 cannot be matched with the outputs.
    are_numbered = sorted(config.id2label) == list(range(config.num_labels))
    return tuple(str(config.id2label[i]) if are_numbered else f"LABEL_{i}" for i in range(config.num_labels))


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
        settings = stated.to_dict()
        if (settings.get("quantization_config") or {}).get("quant_method") != "torchao":
            return type(stated).from_dict(_without_code(name, settings))
        config = type(stated).from_dict(_without_code(name, settings | {"quantization_config": None}))
    if find_spec("torchao") is None:
        raise ModelError(f"{name} was quantized by torchao; install it with: pip install torchao")
    from torchao.quantization import FqnToConfig

    # The stored recipe names functions to call. It is not needed, since each stored tensor states its own scheme.
    config.quantization_config = transformers.TorchAoConfig(FqnToConfig())
    return config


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


def _kind(transformers: Any, name: str, config: Any) -> Kind:
    """A family may have several kinds of model, and then the checkpoint says which it is."""
    kind = kind_of(transformers, config.architectures or ())
    if kind is None and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return IMAGE_CLASSIFIER
    is_generator = kind is not None and kind.task in WRITERS
    if kind is None or ((kind.task == "embedding" or is_generator) and config.is_encoder_decoder != is_generator):
        raise ModelError(
            f"{name} is a {config.model_type} model, and hwsim knows no task for "
            f"{(config.architectures or ['a config without architectures'])[0]}; build it in file.py:function"
        )
    return kind


def _without_timm(transformers: Any, config: Any) -> dict[str, str] | None:
    """Give a detector transformers' own ResNet in place of timm's equal one, and return the weights' new names."""
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or not backbone.model_type.startswith("timm"):
        return None
    stated = backbone.to_dict()
    stated |= stated.get("model_args") or {}
    name = stated.get("backbone") or stated.get("architecture")
    if name not in _TIMM_RESNETS or stated.get("output_stride") not in (None, 32):
        return None
    block, depths = _TIMM_RESNETS[name]
    config.backbone_config = transformers.ResNetConfig(
        num_channels=stated.get("num_channels", 3),
        layer_type=block,
        depths=depths,
        hidden_sizes=[(64 if block == "basic" else 256) << stage for stage in range(4)],
        out_indices=[index % 5 for index in stated.get("out_indices") or [4]],
    )
    return {rf"\.model\.{re.escape(theirs)}\.": f".model.{ours}." for theirs, ours in _TIMM_LAYERS.items()}


def _module(transformers: Any, name: str, config: Any, kind: Kind) -> nn.Module:
    loader, renamed = getattr(transformers, kind.loader), _without_timm(transformers, config)
    if kind.reads == "text" and kind.task not in ("language", "text2text"):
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
            # torchao rounds a layer's input in the model's own type.
            dtype="auto" if hasattr(config, "quantization_config") else torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
            key_mapping=renamed,
            output_loading_info=True,
            # Its own error for these only points to a log, which is silenced.
            ignore_mismatched_sizes=True,
        )
    # transformers fills in random weights, which would pass for a model with poor accuracy.
    untrained = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if untrained := {key for key in untrained if not _NEVER_USED.search(key)}:
        raise ModelError(
            f"{name} has no weights that fit {min(untrained)}; pass a checkpoint trained to {kind.purpose}"
        )
    if lost := _lost_weights(module, report["unexpected_keys"]):
        raise ModelError(f"{name} has the weight {min(lost)}, which the model of its config.json would leave unused")
    loaded: nn.Module = module.eval()
    return loaded


def _lost_weights(module: nn.Module, unused: Iterable[str]) -> list[str]:
    """The unused weights of further layers or of a known one. Heads for other tasks, such as a pooler, are no loss."""
    patterns = {re.sub(r"\d+", "#", key) for key, _ in module.named_parameters()}
    layers = tuple(f"{path}." for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d))
    return [key for key in unused if re.sub(r"\d+", "#", key) in patterns or key.startswith(layers)]


def _load_audio_features(transformers: Any, name: str) -> AudioFeatures:
    try:
        source = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        return AudioFeatures.from_transformers(source)
    except Exception as error:
        raise ModelError(
            "its feature extractor (preprocessor_config.json) is missing or does not load; "
            "pass the model's inputs as .npy or .npz data"
        ) from error


def _load_tokenizer(transformers: Any, name: str, module: Any, kind: Kind) -> Tokenizer:
    advice = "save the tokenizer beside the model, or pass token ids as .npy or .npz data"
    try:
        _check_tokenizer_class(transformers, name, module.config)
        source = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"its tokenizer is missing or does not load; {advice}") from error
    # Without its files, transformers makes up a tokenizer that knows no words.
    if not source.get_vocab().keys() - set(source.all_special_tokens):
        raise ModelError(f"its tokenizer is missing; {advice}")
    if kind.reads != "text":  # It only spells out what the model generates.
        return Tokenizer.from_transformers(source)
    settings = stored_json(name, "sentence_bert_config.json", download=True) if kind.task == "embedding" else None
    positions = min(filter(None, (_positions(module), (settings or {}).get("max_seq_length"))), default=None)
    return Tokenizer.from_transformers(source, positions).for_model(module.forward)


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
