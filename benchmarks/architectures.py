"""A tiny model of any architecture that transformers lists, made from its default config, and inputs for it."""

import dataclasses
import inspect
import math
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

# Each task's lists in transformers, by the X of MODEL_FOR_X_MAPPING_NAMES.
TASKS = {
    "classification": ["IMAGE_CLASSIFICATION"],
    "detection": ["OBJECT_DETECTION"],
    "segmentation": [f"{kind}_SEGMENTATION" for kind in ("SEMANTIC", "IMAGE", "INSTANCE", "UNIVERSAL")],
    "ctc": ["CTC"],
    "speech": ["SPEECH_SEQ_2_SEQ"],
    "text2text": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "language": ["CAUSAL_LM"],
}
VOCABULARY, WIDTH, HEADS, IMAGE = 128, 32, 2, 64
_MOST_PARAMETERS = 40e6
_SPECIAL_TOKENS = 23
# A setting whose name matches is cut down to this. The first match counts.
_COUNTS = {
    r"num_(feat_extract|conv)_layers|.*(_id|_ids|_index|_idx)": math.inf,
    r".*vocab_size.*|.*_vocab": VOCABULARY,
    r"first_k_dense_replace|num_(dense|kv_shared)_layers|moe_layer_start_index": 0,
    r"(\w+_)?(num|n)_(\w+_)?(layers?|blocks)(_per_stack)?|\w*coder_layers|depths?|depth_coefficient": 1,
    r"num_block_repeats|.*numb_of_layers|n_groups?|topk_group|num_expert_group|o_groups|group_detr": 1,
    r".*experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|hc_sinkhorn_iters|num_self_attends_per_block": 2,
    r".*(num|n)_(\w+_)?experts|zero_expert_num|num_(queries|detection_tokens|latents)|two_stage_num_proposals": 4,
    r"(pretrain_)?image_size|max_source_positions": IMAGE,
    # The inputs must be longer than a window, or its mask would do nothing.
    r"window_size|attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"word_(timestamp|boundary)_layer": 0,
    r"num_filters": 2,
    r"(mamba_)?chunk_size|sliding_window(_size)?|attention_window(_size)?|\w+_attn_chunk_length": 4,
}
_WIDTHS = {
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*heads(_per_layer)?|n_head|num_query_groups": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r".*head_?(dim|size)|.*d_head|dim_head|d_kv|kv_channels|mamba_d_state|(ssm_)?state_size": WIDTH // HEADS,
    r".*(intermediate|ffn|feed_?forward|mlp).*(size|dim|mlp)|d_ff|dff|dim_ff|d_inner": 48,
    r".*(hidden|embed|embedding|emb|proj|projection|output)_(size|dim)s?(_\w+)?|.*_(dims?|rank|width)": WIDTH,
    r"d_model|n_embd|d_latents|.*_channels?|\w+_feature_size|num_conv_pos_embeddings|hc_lowrank": WIDTH,
}
# Some default configs leave these open, and then do not run.
_IF_OPEN = {"vocab_size": VOCABULARY, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
_OCR_BLOCK = {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]} | {
    f"{name}_{ratio}ratio": [[size if on else 1 for on in axes], 1, [size // 2 * on for on in axes]]
    for ratio, size in {"long": 7, "mid": 5, "short": 3}.items()
    for name, axes in {
        "vertical_long_to_small_conv": (1, 0),
        "horizontal_small_to_long_conv": (0, 1),
        "symmetric_conv_long": (1, 1),
    }.items()
}
_OCR = {"intraclass_block_config": _OCR_BLOCK, "kernel_list": [3, 2, 2], "scale_factor_list": [1, 2, 4, 8]}
# What the rules cannot know, by a pattern of "task/model type".
_SETTINGS: dict[str, dict[str, Any]] = {
    ".*/cvt": {"depth": [1, 2, 3]},
    ".*/pvt": {"image_size": 224, "hidden_sizes": [16, 16, 16, 32]},
    ".*/bit": {"num_groups": 2},
    ".*/pp_lcnet_v4": {"stem_channels": [3, 48, 96]},
    ".*/pp_ocrv6_.*": {"layer_list_out_channels": [96, 192, 384, 768]},
    "segmentation/resnet": {"out_indices": [1, 2, 3, 4]},
    ".*/efficientnet": {"width_coefficient": 1.0, "hidden_dim": 1280},
    ".*/shieldgemma2": {"yes_token_index": 5, "no_token_index": 6},
    "segmentation/detr": {"d_model": 128, "encoder_attention_heads": 8, "decoder_attention_heads": 8},
    ".*/oneformer": {"decoder_layers": 2, "query_dec_layers": 1},
    ".*/(d_fine|deformable_detr|deimv2|rt_detr_v2)": {"decoder_layers": 2},
    ".*/deformable_detr": {"d_model": 4 * WIDTH},  # Its group norms have 32 groups.
    ".*/lw_detr": {"projector_scale_factors": [1.0]},
    ".*/pp_doclayout_v2": {"class_thresholds": [0.5, 0.5], "class_order": [0, 1]},
    ".*/pp_ocrv._(server|medium)_det": _OCR,
    "segmentation/(beit|data2vec-vision)": _STAGES,
    ".*/dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    ".*/sapiens2": {"head_config": {"upsample_out_channels": [8], "conv_out_channels": [8]}},
    ".*/(hunyuan_v1_.*|ministral)": {"head_dim": WIDTH // HEADS},
    ".*/longcat_flash": {"head_dim": WIDTH // HEADS // 2},
    ".*/nemotron": {"num_key_value_heads": 1},
    ".*/mamba2": {"num_heads": 2 * HEADS},
    ".*/bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    ".*/(jamba|rwkv)": {"num_hidden_layers": 2},
    ".*/zamba": {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2, "attention_hidden_size": None},
    ".*/dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    ".*/recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    ".*/granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ".*/lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    ".*/gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    ".*/dory": {"num_hidden_layers": 3, "layer_types": None},
    ".*/hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_hidden_layers": 2},
    ".*/kolibri1_1": dict.fromkeys(["index_layers", "kv_source_layers", "mlp_only_layers"]),
    ".*/qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    ".*/reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"]},
    ".*/xlstm": {"hidden_size": 128, "embedding_dim": 128},
    ".*/xmod": {"default_language": "en_XX"},
    ".*/musicgen.*_decoder": {"num_codebooks": 1},
    ".*/mimi": {"upsample_groups": WIDTH},
    ".*/speecht5": {"vocab_size": VOCABULARY},
    ".*/falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": "auto"},
}


def listed() -> dict[str, str]:
    """The name of each model class, by "task/model type". Where one type has several in a task, the first counts."""
    found: dict[str, str] = {}
    for task, lists in TASKS.items():
        for kind, classes in (
            x for name in lists for x in getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES").items()
        ):
            found.setdefault(f"{task}/{kind}", classes if isinstance(classes, str) else classes[0])
    return found


def _cut(value: Any, most: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_cut(x, most) for x in value)
    return type(value)(min(value, most)) if type(value) in (int, float) else value


def _shrunk(task: str, config: Any, rules: dict[str, Any]) -> Any:
    if config.model_type == "timm_backbone":
        config = transformers.ResNetConfig(out_indices=list(config.out_indices))
    stored = {field.name: config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)}
    old, new = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}, {}
    for name, value in old.items():
        most = next((most for pattern, most in rules.items() if re.fullmatch(pattern, name)), math.inf)
        if isinstance(value, transformers.PreTrainedConfig):
            new[name] = _shrunk(task, value, rules)
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            new[name] = VOCABULARY - 1 - value % _SPECIAL_TOKENS
        else:
            new[name] = _IF_OPEN.get(name) if value is None else _cut(value, most)
    if old.get("num_key_value_heads") not in (None, old.get("num_attention_heads")):
        new["num_key_value_heads"] = 1
    new |= _one_layer_of_each_kind(config, old, new)
    new.pop("_out_features", None)
    if stages := new.pop("_out_indices", None):
        new["out_indices"] = list(stages)
        if "num_hidden_layers" in old:  # A transformer's stages are its layers.
            new |= {"num_hidden_layers": len(stages), "out_indices": list(range(1, len(stages) + 1))}
    for pattern, settings in _SETTINGS.items():
        new |= settings if re.fullmatch(pattern, f"{task}/{config.model_type}") else {}
    return type(config)(**new)


def _one_layer_of_each_kind(config: Any, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The depth, and the lists that have an entry for each layer."""
    depth = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    lists = [name for name, x in old.items() if isinstance(x, list | tuple) and 4 < len(x) == old.get(depth)]
    if not lists:
        return {}
    kinds = [old[name] for name in lists if isinstance(old[name][0], str)]
    kept = sorted({tuple(kind[i] for kind in kinds): i for i in range(old[depth])}.values())
    return {depth: len(kept)} | {name: [new[name][i] for i in kept] for name in lists}


def inputs_for(name: str, model: Any, samples: int, tokens: int = 7) -> dict[str, torch.Tensor]:
    """A model that can continue a text gets only text, even if it also takes images or audio."""
    task, config, takes = name.partition("/")[0], model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(5, VOCABULARY - _SPECIAL_TOKENS, (samples, tokens))
    decoder = {"decoder_input_ids": ids[:, 2:].flip(1)} if config.is_encoder_decoder and model.can_generate() else {}
    if task == "language" or model.main_input_name == "input_ids":
        return {"input_ids": ids} | ({"attention_mask": torch.ones_like(ids)} | decoder if decoder else {})
    if task in ("ctc", "speech", "text2text"):
        return _audio(model, samples) | decoder
    vision = getattr(config, "vision_config", None) or getattr(config, "backbone_config", None) or config
    size = getattr(vision, "image_size", None) or IMAGE
    # Noise alone would look the same to every pooling layer.
    images = nn.functional.interpolate(torch.randn(samples, 3, 2, 2), size if isinstance(size, int) else size[-2:])
    images += torch.randn_like(images) / 2
    if "pixel_values_videos" in takes:
        return {"pixel_values_videos": torch.stack([images, images.flip(-1)], 1)}
    if "spatial_shapes" in takes:
        patches = nn.functional.unfold(images, vision.patch_size, stride=vision.patch_size).mT
        shapes, mask = torch.full((samples, 2), size // vision.patch_size), torch.ones(patches.shape[:2], dtype=int)
        return {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": mask}
    if "task_inputs" in takes:
        return {"pixel_values": images, "task_inputs": torch.randint(3, (samples, config.task_seq_len))}
    return {"pixel_values" if "pixel_values" in takes else model.main_input_name: images}


def _audio(model: Any, samples: int) -> dict[str, torch.Tensor]:
    config = getattr(model.config, "encoder_config", None) or getattr(model.config, "encoder", model.config)
    keys = "feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel"
    bins = next(filter(None, (getattr(config, key, None) for key in keys)), None)
    if bins is None or model.main_input_name == "input_values":
        return {model.main_input_name: torch.randn(samples, 4000)}
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return {"input_features": torch.randn(samples, bins, 2 * config.max_source_positions)}
    # Some models stack several frames, and their first layer tells how many.
    first = next(x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv1d | nn.Conv2d))
    is_stacked = isinstance(first, nn.Linear) and first.in_features % bins == 0
    return {"input_features": torch.randn(samples, 48, first.in_features if is_stacked else bins)}


@torch.no_grad()
def _randomize(name: str, model: Any) -> None:
    """transformers starts many weights at or near 0, which would hide the branches that they lie on."""
    for module in model.modules():
        for weight in (x for x in module.parameters(recurse=False) if x.is_floating_point() and x.numel()):
            if isinstance(module, nn.Embedding):
                weight.normal_(0, 0.5)
            elif weight.squeeze().ndim > 1:
                weight.normal_(
                    0, (weight[0].numel() if isinstance(module, nn.modules.conv._ConvNd) else weight.shape[-1]) ** -0.5
                )
            else:
                weight += torch.randn_like(weight) * 0.2
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    model(**inputs_for(name, model, 16 if norms else 2))
    for norm in norms:
        norm.eval().running_var += 0.1 * norm.running_var.mean()


def build(name: str) -> Any:
    """The tiny model. If it does not run with narrow layers, it keeps its widths, provided that it is small enough."""
    kind, failure = getattr(transformers, listed()[name]), None
    default = transformers.CONFIG_MAPPING[name.partition("/")[2]]()
    if not isinstance(default, kind.config_class):
        default = kind.config_class()
    for rules in (_COUNTS | _WIDTHS, _COUNTS):
        try:
            torch.manual_seed(0)
            config = _shrunk(name.partition("/")[0], default, rules)
            if name.startswith("language/") and hasattr(config, "is_decoder"):
                config.is_decoder = True
            with torch.device("meta"):
                if (size := kind(config).num_parameters()) > _MOST_PARAMETERS:
                    raise MemoryError(f"it keeps {size:,} parameters")
            model = kind(config).float().eval()
            _randomize(name, model)
            return model
        except Exception as error:
            failure = failure or error
    raise failure
