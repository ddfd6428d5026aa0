"""The kept captures of built-in models."""

import os
from unittest.mock import Mock

import platformdirs
import pytest

import hwsim
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.frontend import capture, capture_cache
from hwsim.frontend.pipeline import lowered
from hwsim.models.zoo import BUILTIN, load_builtin, load_digits

X = load_digits("calibration")[0][:8]


@pytest.mark.parametrize("name", BUILTIN)
def test_a_kept_capture_gives_the_same_program(name):
    captures = [capture.Capture(load_builtin(name), [X], builtin=builtin) for builtin in (None, name)]
    for preset in ("int8", "int8-only", "mxfp8")[: 2 + (name != "digits-bnn")]:
        fresh, kept = (fingerprint(lowered(one, hwsim.accelerator(preset).spec)[0]) for one in captures)
        assert fresh == kept


def test_a_kept_capture_is_used_only_while_nothing_has_changed(monkeypatch, tmp_path):
    model, made = load_builtin("digits-bnn"), []
    real = capture.Capture(model, [X])
    monkeypatch.setattr(capture, "_captured", lambda *_: made.append(1) or (real.network, real.interface))
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)
    path = tmp_path / "captures" / "digits-bnn"

    def is_captured_anew(x=X):
        made.clear()
        capture.Capture(model, [x], builtin="digits-bnn")
        return bool(made)

    assert [is_captured_anew(), is_captured_anew()] == [True, False]
    for change in (
        lambda: model.head.weight.data.mul_(2),
        lambda: monkeypatch.setattr(capture_cache, "_sources", lambda: b"edited"),
        lambda: monkeypatch.setattr(capture_cache.torch, "__version__", "3.0"),
        lambda: path.write_bytes(path.read_bytes()[:-1]),
    ):
        change()
        assert [is_captured_anew(), is_captured_anew()] == [True, False]
    assert is_captured_anew(X[:4])
    assert path.parent.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as as_another_user:
        as_another_user.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
        assert is_captured_anew(X[:4])
    monkeypatch.setattr(platformdirs, "user_cache_path", Mock(side_effect=RuntimeError("no home folder")))
    assert is_captured_anew(X[:4])
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: path)  # No folder can be made in a file.
    assert [is_captured_anew(), is_captured_anew()] == [True, True]
