"""The manual's examples run, and its reference is complete."""

import re
from pathlib import Path

import pytest
import torch
import yaml

import hwsim
from hwsim.spec import preset_names
from hwsim.spec.keys import datapath_keys

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{page.name}"
            for page in sorted(ROOT.glob("docs/*.md"))
            if "```python" in page.read_text("utf-8") and page.stem != "models-and-data"
        ),
    ],
)
def test_python_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(torch.backends.quantized, "engine", torch.backends.quantized.engine)  # An example sets it.
    for code in blocks(page, "python"):
        exec(code, {})


def test_spec_examples():
    for text in [*blocks("docs/spec.md", "yaml"), (ROOT / "examples/my-npu.yaml").read_text(encoding="utf-8")]:
        assert hwsim.accelerator(yaml.safe_load(text)).spec.layers


def test_the_formats_example():
    [text] = blocks("docs/plug-ins.md", "yaml")
    assert hwsim.accelerator(yaml.safe_load(text)).spec.weights.number_format.block_size == 16


def test_every_key_and_preset_is_documented():
    page = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    names = [re.sub(r"^(inputs|weights|outputs)\.", "", key) for key in (*datapath_keys(), *preset_names())]
    assert [name for name in names if f"`{name}`" not in page] == []
