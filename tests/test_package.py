"""Imports, the wheel and the kernel cache."""

import configparser
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions

import grimp
import pytest
import torch

import hwsim
from tests.support import ROOT


def python(code, cwd=ROOT):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


def test_the_core_runs_without_torch():
    code = "import hwsim.graph.storage, sys; print(hwsim.accelerator().matmul([2], [3]).values, 'torch' in sys.modules)"
    assert python(code).stdout == "6 False\n"


def test_help_and_specs_need_neither_torch_nor_numba():
    assert python("import hwsim.cli, hwsim.spec, sys; print({'torch', 'numba'} & set(sys.modules))").stdout == "set()\n"


def declared():
    """The distributions that hwsim needs, and those that its extras add."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = " ".join(text for name, text in setup["options.extras_require"].items() if name != "dev")
    return [set(re.findall(r"([\w-]+)>=", text.lower())) for text in (setup["options"]["install_requires"], extras)]


def test_a_model_runs_with_no_extra_and_no_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    extras = declared()[1] - {"jinja2", "markupsafe"}  # torch installs these.
    missing = [name for name, owners in packages_distributions().items() if set(map(str.lower, owners)) <= extras]
    code = f"import sys; sys.modules.update(dict.fromkeys({missing}))\n"
    code += "import tempfile, torch, hwsim.cli; tempfile._candidate_tempdir_list = list; tempfile.tempdir = None\n"
    done = python(code + "hwsim.cli.main(['run', 'digits-resnet', '--limit', '4'])")
    assert (done.returncode, done.stdout[:13]) == (0, "digits-resnet"), done.stderr


def test_so_does_one_from_a_pt2_file(monkeypatch, tmp_path):
    torch.export.save(torch.export.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),)), tmp_path / "m.pt2")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    code = "import tempfile, torch, hwsim.models.sources as sources\n"
    code += "tempfile._candidate_tempdir_list = list; tempfile.tempdir = None\n"
    done = python(code + f"print(tuple(sources.load_model({str(tmp_path / 'm.pt2')!r}).module.weight.shape))")
    assert done.stdout == "(3, 4)\n", done.stderr


def test_listing_formats_needs_neither():
    code = "import sys, hwsim.cli; hwsim.cli.app(['formats', 'list'], standalone_mode=False)\n"
    code += "print({'torch', 'numba'} & set(sys.modules))"
    assert python(code).stdout.endswith("\nset()\n")


@pytest.mark.parametrize("name", ["formats", "models"])
def test_the_top_level_folders_refuse_their_bare_names(name):
    assert f"import this package as hwsim.{name}" in python(f"import {name}").stderr


def test_every_public_name_exists():
    assert [name for name in hwsim.__all__ if not hasattr(hwsim, name)] == []


def test_every_package_that_is_imported_is_declared_with_a_floor():
    known = set.union(*declared())
    modules = grimp.build_graph("hwsim", include_external_packages=True, cache_dir=None).modules
    imported = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"hwsim"}
    owners = packages_distributions()
    assert {name for name in imported if not known & set(map(str.lower, owners.get(name, [name])))} == set()


@pytest.fixture
def source(tmp_path):
    for name in ("hwsim", "formats", "models"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_wheel_holds_all_of_hwsim_and_nothing_else(source):
    expected = {
        f"hwsim/{path.relative_to(source).as_posix().removeprefix('hwsim/')}" for path in source.glob("*/**/*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    [wheel] = source.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    assert sum(path.stat().st_size for path in source.glob("models/assets/*")) < 2_000_000


def test_the_kernel_cache_is_used_until_a_helper_changes(source):
    code = """
import numpy as np
from hwsim.arith.floats import elementwise
out = np.zeros(1, np.float32)
elementwise(0, np.ones(1, np.float32), out)
print(f"{out[0]:.2f}", sum(elementwise.stats.cache_hits.values()))
"""
    assert [python(code, source).stdout for _ in range(2)] == ["2.72 0\n", "2.72 1\n"]
    helper = source / "hwsim/arith/series.py"
    helper.write_text(helper.read_text().replace("EXP = tuple(1 /", "EXP = tuple(10 /"))
    assert python(code, source).stdout == "27.18 0\n"
