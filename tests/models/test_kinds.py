"""Each kind of Hugging Face model loads from its folder with its task, and with what reading its data needs."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from hwsim.errors import ModelError
from hwsim.models.sources import load_model

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
LAYERS = {
    "d_model": 8,
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2))},
}
WORDS = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "|"])}


def saved(folder, model, *readers, **files):
    for part in (model, *readers):
        part.save_pretrained(folder)
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    return load_model(str(folder))


@pytest.fixture(scope="module")
def words():
    return transformers.BertTokenizer(vocab=WORDS)


def test_text_to_text_and_tagging(tmp_path, words):
    config = transformers.T5Config(vocab_size=7, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    writer = saved(tmp_path / "t5", transformers.T5ForConditionalGeneration(config), words)
    assert (writer.task, writer.class_names) == ({"kind": "text2text"}, None)
    assert "token_type_ids" not in writer.tokenizer.input_names
    config = transformers.BertConfig(vocab_size=7, id2label={0: "O", 1: "B-PER"}, **SIZES)
    tagger = saved(tmp_path / "bert", transformers.BertForTokenClassification(config), words)
    assert (tagger.task, tagger.class_names) == ({"kind": "tokens"}, ("O", "B-PER"))
    with pytest.raises(ModelError, match="knows no task for T5Model"):
        saved(tmp_path / "bare", transformers.T5Model(writer.module.config), words)


@pytest.mark.parametrize(
    ("mode", "further", "task"),
    [
        ("mean_tokens", "Normalize", {"kind": "embedding", "pooling": "mean"}),
        ("cls_token", "Normalize", {"kind": "embedding", "pooling": "cls"}),
        ("max_tokens", "Normalize", {"kind": "features"}),
        ("mean_tokens", "Dense", {"kind": "features"}),
    ],
)
def test_an_embedding_is_pooled_only_as_its_files_say(tmp_path, words, mode, further, task):
    files = {
        "modules.json": [{"type": f"models.{x}", "path": x} for x in ("Transformer", "Pooling", further)],
        "Pooling/config.json": {f"pooling_mode_{mode}": True, "pooling_mode_lasttoken": False},
        "sentence_bert_config.json": {"max_seq_length": 12},
    }
    found = saved(tmp_path, transformers.BertModel(transformers.BertConfig(vocab_size=7, **SIZES)), words, **files)
    assert (found.task, found.tokenizer.context) == (task, 12)


def test_speech(tmp_path, words):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(vocab_size=7, **LAYERS, **tokens))
    found = saved(tmp_path / "whisper", model, words, transformers.WhisperFeatureExtractor())
    assert (found.task, found.audio.most_seconds) == ({"kind": "speech"}, 30)
    assert found.tokenizer.text(torch.tensor([2, 5])) == "a"
    with pytest.raises(ModelError, match="takes audio"):
        load_model(str(tmp_path / "whisper"), "imagenet")
    front = {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=7, **front, **SIZES))
    found = saved(tmp_path / "ctc", model, transformers.Wav2Vec2FeatureExtractor(), **{"vocab.json": WORDS})
    assert found.task == {"kind": "ctc", "vocabulary": list(WORDS), "blank": 0, "space": "|"}


def test_an_image_reader_has_both_a_processor_and_a_tokenizer(tmp_path, words):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(image_size=16, **SIZES), transformers.BertConfig(vocab_size=7, **SIZES)
    )
    files = {"preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": 16}}
    found = saved(tmp_path, transformers.VisionEncoderDecoderModel(config), words, **files)
    assert (found.task, found.preprocess.shape) == ({"kind": "image2text"}, (3, 16, 16))
    assert found.tokenizer.text(torch.tensor([2, 5])) == "a"


def test_a_segmenter_says_how_its_masks_are_numbered(tmp_path):
    stage = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = transformers.SegformerConfig(num_encoder_blocks=1, patch_sizes=[3], strides=[2], num_labels=3, **stage)
    settings = {"image_processor_type": "SegformerImageProcessor", "size": 16, "do_reduce_labels": True}
    model = transformers.SegformerForSemanticSegmentation(config)
    found = saved(tmp_path, model, **{"preprocessor_config.json": settings})
    assert (found.task, found.preprocess.shape) == ({"kind": "segmentation", "reduce_labels": True}, (3, 16, 16))


def timm_name(key):
    key = key.replace("embedder.embedder.convolution", "conv1").replace("embedder.embedder.normalization", "bn1")
    key = re.sub(r"encoder\.stages\.(\d)\.layers", lambda x: f"layer{int(x[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.convolution", lambda x: f"conv{int(x[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.normalization", lambda x: f"bn{int(x[1]) + 1}", key)
    return key.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")


def test_a_detector_with_timms_resnet_loads_without_timm(tmp_path):
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_indices": [4]}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**sizes), num_labels=3, **LAYERS)
    model = transformers.DetrForObjectDetection(config)
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({timm_name(key): x for key, x in weights.items()}, tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"backbone_config": None, "backbone": "resnet18", "use_timm_backbone": True}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "DetrImageProcessor"}')
    found = load_model(str(tmp_path), image_size=64)
    assert (found.task, found.preprocess.resize) == ({"kind": "detection", "scores": "softmax"}, 64)
    torch.testing.assert_close(found.module.state_dict(), model.state_dict(), rtol=0, atol=0)
