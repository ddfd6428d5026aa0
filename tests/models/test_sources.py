import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hwsim.errors import HwsimWarning, ModelError
from hwsim.models import sources
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def refusal(name):
    with pytest.raises(ModelError) as caught:
        load_model(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("digit-resnet", "did you mean 'digits-resnet'"),
        ("DIGITS_VIT", "did you mean 'digits-vit'"),
        ("bert", "owner/name"),
        ("", "owner/name"),
        ("runs/best.pt", "file.py:function"),
        ("best.ckpt", "file.py:function"),
        ("net.keras", "an .onnx, .tflite or .pt2 file"),
        ("net.onnx", "no file 'net.onnx'"),
        ("model.safetensors", "its Hugging Face folder"),
        ("runs/net.pt2", "no file 'runs/net.pt2'"),
        ("runs/net.py:build", "no file 'runs/net.py'"),
        ("net.py", "net.py:build"),
        ("./gone", "no file or folder"),
        ("/gone/too", "no file or folder"),
        (".", "no config.json"),
    ],
)
def test_wrong_names_get_advice_without_the_network(monkeypatch, name, advice):
    monkeypatch.setattr(sources, "load_hugging_face", lambda *_: pytest.fail("asked the hub"))
    assert advice in refusal(name)


def test_function_with_a_sibling_and_a_preprocess(tmp_path, capsys):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/sibling_sizes.py").write_text("WIDTH = 7")
    (tmp_path / "code/net.py").write_text(
        "import argparse, torch\n"
        "from hwsim.models.preprocess import Preprocess\n"
        "from sibling_sizes import WIDTH\n"
        "argparse.ArgumentParser().parse_args()\n"
        "def build():\n"
        "    print('building')\n"
        "    return torch.nn.Linear(2, WIDTH), Preprocess(resize=(4, 4))\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit('training')\n"
    )
    model = load_model("code/net.py:build")
    assert (model.module.out_features, model.module.training) == (7, False)
    assert model.preprocess == Preprocess(resize=(4, 4))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("tail", ["", ".module()"])
def test_function_that_exports(tmp_path, tail):
    (tmp_path / "net.py").write_text(
        f"import torch\ndef build(): return torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)){tail}"
    )
    assert load_model("net.py:build").module(torch.tensor([[-1.0, 0, 2]] * 2)).tolist() == [[0, 0, 2]] * 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\ndef build(:", "net.py, line 2: SyntaxError"),
        ("import absent_package", "net.py, line 1: ModuleNotFoundError"),
        ("import torch\ndef build():\n    torch.nn.Linear(2, -1)", "net.py, line 3: RuntimeError"),
        ("import sys\nsys.exit(3)", "net.py, line 2: SystemExit: 3"),
        ("def build(size): ...", "net.py:build: TypeError: build() missing"),
        ("def build(): return {}", "returned dict; return an nn.Module"),
        ("def built(): ...", "did you mean 'built'"),
    ],
)
def test_errors_in_the_file(tmp_path, code, message):
    (tmp_path / "net.py").write_text(code)
    assert message in refusal("net.py:build")


def test_pt2(tmp_path):
    net, images = nn.Conv2d(3, 2, 3), torch.rand(5, 3, 14, 14)
    dynamic = [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(net, (images[:2],), dynamic_shapes=dynamic), "net.pt2")
    model = load_model("net.pt2")
    assert torch.equal(model.module(images), net(images))

    torch.export.save(torch.export.export(nn.Linear(4, 2), (torch.ones(3, 4),)), "static.pt2")
    model = load_model("static.pt2")
    assert model.preprocess is None

    torch.save(net.state_dict(), "weights.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "net.pt2").read_bytes()[:500])
    for name in ("weights.pt2", "cut.pt2"):
        assert "torch.export.save" in refusal(name)


def test_quantized_pt2_loads_quietly_in_a_fresh_process():
    import torch.ao.quantization.fx._decomposed

    class Rounds(nn.Module):
        def forward(self, x):
            return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.25, 0, -128, 127, torch.int8)

    torch.export.save(torch.export.export(Rounds(), (torch.ones(1),)), "int8.pt2")
    code = "import torch, hwsim.models.sources as s\n"
    code += "print(s.load_model('int8.pt2').module(torch.ones(1)).item())"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("4\n", "")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def config(transformers):
    return transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={1: "dog", 0: "cat"})


def test_hugging_face_folder(transformers, config, capfd):
    transformers.ResNetForImageClassification(config).to(torch.bfloat16).save_pretrained("net")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 28}).save_pretrained("net")
    capfd.readouterr()
    model = load_model("net")
    assert capfd.readouterr() == ("", "")
    assert (model.class_names, model.module.training) == (("cat", "dog"), False)
    assert (model.preprocess.resize, model.preprocess.crop) == (32, (28, 28))
    assert model.module(torch.ones(1, 3, 28, 28)).logits.dtype == torch.float32


def test_a_model_without_a_usable_processor_still_loads(transformers, config):
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    with pytest.warns(HwsimWarning, match=r"is missing.*\.npy"):
        assert load_model("net").preprocess is None
    assert load_model("net", "unit", 32).preprocess == Preprocess(resize=(32, 32))


@pytest.mark.parametrize("kind", ["MobileViT", "EfficientNet", "Levit", "Perceiver", "ViT", "Bit"])
def test_pixels_are_the_processors_own(transformers, config, kind):
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    (processor := getattr(transformers, f"{kind}ImageProcessorPil")()).save_pretrained("net")
    preprocess = load_model("net").preprocess
    image = Image.fromarray(np.random.default_rng(2).integers(0, 256, (45, 70, 4), dtype=np.uint8))
    for mode in ("RGB", "RGBA", "LA", "L", "P"):
        image.convert(mode).save("image.png")
        with Image.open("image.png") as saved:
            np.testing.assert_array_equal(preprocess(saved), processor(saved, do_convert_rgb=True)["pixel_values"][0])


def amend(path, **settings):
    with open(path) as file:
        before = json.load(file)
    with open(path, "w") as file:
        json.dump(before | settings, file)


@pytest.fixture
def kernels_asked_for(transformers, monkeypatch):
    """A tiny language model in `net`, and a stand-in for the hub that records each request for a kernel."""
    from transformers.integrations import hub_kernels

    asked = []

    def get_kernel(name, *args, **options):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(hub_kernels, "get_kernel", get_kernel, raising=False)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", get_kernel, raising=False)
    monkeypatch.setattr(hub_kernels, "kernelize", lambda *args, **options: asked.append("any"), raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", hub_kernels.kernelize, raising=False)
    monkeypatch.setattr(pytest.importorskip("kernels"), "get_kernel", get_kernel)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=9, num_hidden_layers=2, num_local_experts=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained("net")
    return asked


@pytest.mark.filterwarnings("ignore:.*its tokenizer is missing")
@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "owner/repo"},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "owner/repo", "_attn_implementation_internal": "owner/repo"},
        {"attn_implementation": {"": "owner/repo"}},
        {"experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoModelForCausalLM": "owner/repo--own.Model"}},
        {"attn_implementation": "owner/repo", "tokenizer_class": "MixtralForCausalLM"},
    ],
)
def test_a_config_selects_no_code(kernels_asked_for, settings):
    ids = torch.tensor([[1, 2, 3]])
    expected = load_model("net").module(ids).logits
    amend("net/config.json", **settings)
    assert torch.equal(load_model("net").module(ids).logits, expected)
    assert kernels_asked_for == []


@pytest.mark.filterwarnings("ignore:.*its image processor")
def test_a_sub_config_selects_no_code(transformers, kernels_asked_for):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.CLIPForImageClassification(transformers.CLIPConfig(vision_config=tower)).save_pretrained("clip")
    amend("clip/config.json", attn_implementation={"vision_config": "owner/repo"})
    assert load_model("clip").module.config.vision_config._attn_implementation == "sdpa"
    assert kernels_asked_for == []


def test_quantizers_adapters_and_pickles_are_refused(kernels_asked_for, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "net/model.safetensors").unlink()
    torch.save({"lm_head.weight": Writes()}, "net/pytorch_model.bin")
    assert "cannot load net" in refusal("net")
    (tmp_path / "net/adapter_config.json").write_text("{}")
    assert "merge_and_unload" in refusal("net")
    amend("net/config.json", quantization_config={"quant_method": "mxfp4"})
    assert "quantization_config" in refusal("net")
    assert (kernels_asked_for, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 1}, {"qkv_bias": False}])
def test_trained_weights_are_never_left_out(transformers, settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained("net")
    amend("net/config.json", **settings)
    assert "would leave unused" in refusal("net")


@pytest.mark.filterwarnings("ignore:.*its image processor")
def test_names_numbered_from_1_are_not_used(transformers, config):
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    amend("net/config.json", id2label={"1": "cat", "2": "dog"})
    assert load_model("net").class_names == ("LABEL_0", "LABEL_1")


def test_random_weights_are_never_passed_off_as_trained(transformers, config):
    transformers.ResNetModel(config).save_pretrained("backbone")
    backbone = load_model("backbone", "imagenet")
    assert (type(backbone.module), backbone.task) == (transformers.ResNetModel, {"kind": "features"})
    amend("backbone/config.json", architectures=["ResNetForImageClassification"])
    assert "no weights that fit classifier" in refusal("backbone")
    transformers.ResNetForImageClassification(config).save_pretrained("resized")
    config.num_labels = 5
    config.save_pretrained("resized")
    assert "no weights that fit classifier" in refusal("resized")


def test_other_tasks_and_remote_code_are_refused(transformers, tmp_path):
    transformers.GPT2Config().save_pretrained("net")
    assert "gpt2 model, and hwsim knows no task" in refusal("net")
    (tmp_path / "net/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "net/config.json").write_text(json.dumps({"model_type": "x", "auto_map": {"AutoConfig": "own.C"}}))
    assert "never run" in refusal("net")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("a/b is not a local folder and is not a valid model identifier", "neither a folder nor"),
        ("We couldn't connect.\nCheck your connection.", "cannot load a/b: We couldn't connect."),
    ],
)
def test_hub_failures_are_not_retried(transformers, monkeypatch, failure, message):
    calls = []

    def fail(name, **options):
        calls.append(name)
        raise OSError(failure)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    assert message in refusal("a/b")
    assert calls == ["a/b"]


def test_missing_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[hf]"' in refusal("a/b")
