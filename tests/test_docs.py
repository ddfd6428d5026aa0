"""The manual's examples and commands run, what it names exists, and its reference is complete."""

import configparser
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import typer.main
import yaml
from PIL import Image

import hwsim
from hwsim.cli import app, main
from hwsim.compress.registry import method_of
from hwsim.formats import registry
from hwsim.models.preprocess import Preprocess
from hwsim.models.zoo import load_digits
from hwsim.spec import preset_names
from hwsim.spec.keys import datapath_keys
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.vectors import directed
from tests.support.manual import PAGES, ROOT, anchors, blocks, code_spans, links, text_of

CLI = typer.main.get_command(app)
SMALLER = {
    "microsoft/resnet-18": "digits-resnet",
    "accumulator.bits=12..22": "accumulator.bits=18..19",
    "pe.parameters.LOW=4..8": "pe.parameters.LOW=4,8",
}
ON_FEW_SAMPLES = ("run", "sweep", "size", "pe")
# A command that names one of these is parsed, and not run. They are large, or come from a user's bench or a download.
NOT_AT_HAND = re.compile(
    r"SmolLM|distilbert|smol\.hwsim|\.onnx|\.tflite|t5-small|whisper|detr|rtl\.vcd|golden\.hex|V100|\.mat$|\.tsv\.gz|real\.yaml"
)


def write_photos(folder):
    for i, (image, label) in enumerate(zip(*(x[:8] for x in load_digits("test")), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * image[0])).save(folder / str(label) / f"{i}.png")


def write_log(path):
    ideal = np.tile(np.arange(-80, 81, 2), 20)
    code = np.clip(np.round((ideal + np.random.default_rng(0).normal(0, 5, ideal.shape)) / 12) + 5, 0, 10)
    np.savetxt(path, np.c_[ideal, code], "%d", ",", header="ideal,code", comments="")


STAND_INS = {
    "photos/eval": write_photos,
    "photos/calibration": write_photos,
    "weights.npy": lambda path: np.save(path, np.random.default_rng(0).normal(size=(8, 64))),
    "log.csv": write_log,
    "vectors": lambda path: write_export(path, list(directed(hwsim.accelerator("int8")))[:1], Layout()),
}


def provide_inputs(words):
    """Make the files that the reader would bring. Dumps are those of a chip that has no fault."""
    for before, word in pairwise(words):
        if (before.startswith("--") and before not in ("--data", "--calibration")) or Path(word).exists():
            continue
        if word in STAND_INS:
            STAND_INS[word](Path(word))
        elif word.endswith("dumps"):
            shutil.copytree(before, word, ignore=shutil.ignore_patterns("manifest.json"))


def parse(words):
    """Against the real command, with its spec and its methods."""
    command, arguments = CLI, words[1:]
    while hasattr(command, "commands") and arguments[0] in command.commands:
        command = command.commands[arguments.pop(0)]
    flags = list(pairwise(arguments))
    command.make_context(words[0], arguments).close()
    spec = next((value for flag, value in flags if flag == "--hw" and value in preset_names()), "int8")
    hwsim.accelerator(spec, dict(value.split("=") for flag, value in flags if flag == "--set"))
    for flag, value in flags:
        assert flag != "--hw" or value in preset_names() or value.endswith(".yaml")
        assert flag != "--method" or method_of(value)


def run_hwsim(words, capsys):
    words = [SMALLER.get(word, word) for word in words]
    if words[1] == "pe":
        words += ["--sums", "65536"]
    elif words[1] in ON_FEW_SAMPLES:
        words += ["--limit", "8"] + ["--calibration-limit", "8"] * (not words[2].endswith(".hwsim"))
    provide_inputs(words)
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop, mock.patch.dict(registry._registered):  # Plug-ins end with their command.
        main(words[1:])
    return stop.value.code, "".join(capsys.readouterr())


def run_command(words, expected_status, capsys):
    """What it printed."""
    if words[0] == "make":  # It would run these tests.
        assert f"\n{words[1]}:" in text_of("Makefile")
        return ""
    if any(map(NOT_AT_HAND.search, words)):
        parse(words)
        return ""
    if words[0] == "hwsim":
        status, printed = run_hwsim(words, capsys)
    else:
        if "examples/rtl/" in words[1] and not shutil.which("iverilog"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("iverilog is not installed")
        done = subprocess.run([{"python": sys.executable}.get(words[0], words[0]), *words[1:]], capture_output=True)
        status, printed = done.returncode, (done.stdout + done.stderr).decode()
    assert status == expected_status, f"{' '.join(words)}\n{printed}"
    return printed


def lines_of(text, with_figures):
    if not with_figures:
        text = re.sub(r"(?<![\w.×])[-+]?\d[\d,.]*[M%]?(?![\w×])", "#", text)
    return [" ".join(line.split()) for line in text.splitlines() if line != "..."]


def run_python(code):
    names = {}
    exec(code, names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_reader_can_follow_the_page(page, tmp_path, monkeypatch, capsys):
    """From top to bottom, in one folder. A `text` block after commands is part of what the last one prints."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(torch.backends.quantized, "engine", torch.backends.quantized.engine)  # An example sets it.
    printed, with_figures = None, True
    for block in blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
        if block.language == "sh":
            for words, status in block.commands():
                printed, with_figures = run_command(words, status, capsys), words[1] not in ON_FEW_SAMPLES
            continue
        if block.language == "text" and printed:
            found = lines_of(printed, with_figures)
            assert [line for line in lines_of(block.text, with_figures) if line not in found] == [], printed
        elif block.language == "python":
            run_python(block.text)
        elif block.language == "py":  # It needs a cluster or a download.
            compile(block.text, page, "exec")
        elif block.language == "systemverilog":  # It is an excerpt from an example.
            assert any(block.text in text_of(path) for path in ROOT.glob("examples/**/*.sv"))
        elif block.language == "yaml" and page == "docs/preprocessing.md":
            Preprocess(**yaml.safe_load(block.text))
        elif block.language == "yaml":
            hwsim.accelerator(yaml.safe_load(block.text))
        printed = None


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert len(set(anchors(page))) == len(anchors(page))
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"


def test_the_readme_lists_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {path for path, _ in links("README.md")}


def test_the_source_names_only_pages_that_exist():
    folders = ("hwsim", "formats", "models", "examples", "benchmarks", "scripts")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    assert {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", text_of(path))} <= set(PAGES)


def flags_of(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES)
def test_what_the_prose_names_exists(page):
    """Paths, modules that are run, Python names, and the flags of hwsim's commands."""
    for span in code_spans(page):
        if re.fullmatch(r"(hwsim|formats|models|tests|examples|scripts)/[\w./-]*", span):
            assert (ROOT / span).exists() or (ROOT / "hwsim" / span).exists(), span
        elif found := re.match(r"python (?:-m ([\w.]+)|(\S+\.py))", span):
            assert (ROOT / (found[2] or found[1].replace(".", "/") + ".py")).exists() or (ROOT / found[1]).is_dir()
        elif found := re.match(r"hwsim(\.\w+)+", span):
            pkgutil.resolve_name(found[0])
        elif found := re.match(r"hwsim ([a-z]+)", span):
            assert set(re.findall(r"--[\w-]+", span)) <= flags_of(CLI.commands[found[1]]), span


def test_the_internals_page_follows_a_real_call():
    """Each line of its call tree is a function, in the file named, that a convolution reaches in that order."""
    (tree,) = blocks("docs/internals.md")
    images, calls = torch.rand(1, 2, 4, 4), []
    sim = hwsim.compile(torch.nn.Conv2d(2, 4, 3), "int8", calibration=[images])
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        sim.trace(images)
    finally:
        sys.setprofile(None)
    remaining = iter(calls)
    for line in tree.text.splitlines():
        name, path = line.split()[:2]
        if "compiled" in line:  # The profiler does not see numba's functions.
            assert f"def {name}(" in text_of(f"hwsim/{path}")
        else:
            assert any(code.co_qualname == name and code.co_filename.endswith(path) for code in remaining), name


def test_every_key_preset_and_extra_is_documented():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    assert set(setup["options.extras_require"]) - set(code_spans("README.md")) == {"dev"}
    assert set(preset_names()) <= set(code_spans("docs/presets.md"))
    keys = {re.sub(r"^(inputs|weights|outputs)\.", "", key) for key in datapath_keys()}
    assert keys <= {span for page in PAGES for span in code_spans(page)}
