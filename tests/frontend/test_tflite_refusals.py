"""Damaged and unsupported .tflite files get one line that names the cause."""

import struct

import numpy as np
import pytest

pytest.importorskip("tflite")
pytest.importorskip("ai_edge_litert")

from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.errors import HwsimError, ModelError
from tests.frontend.test_tflite import classifier, streaming, with_lstm
from tests.support.damage import damaged
from tests.support.tflite_files import table

FILES = [file.content() for file in (classifier(), streaming(), with_lstm(True, steps=1, units=2))]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tflite") / "model.tflite"


def refusal(path, content):
    """The message, or None if the file reads."""
    path.write_bytes(content)
    try:
        hwsim.read_tflite(path)
    except HwsimError as error:
        message = str(error)
    else:
        return None
    assert message.isprintable()
    assert len(message) < 500
    return message


@st.composite
def with_a_wrong_word(draw, content):
    """Offsets, lengths and indices are 32-bit words."""
    place = 4 * (draw(st.integers(0, 1 << 16)) * 7919 % (len(content) // 4))
    word = draw(st.sampled_from((0, 1, 2, 5, 1 << 12, 1 << 27, (1 << 31) - 1, 1 << 31, (1 << 32) - 1)))
    return content[:place] + struct.pack("<I", word) + content[place + 4 :]


@settings(max_examples=150)
@given(st.one_of(*map(damaged, FILES), *map(with_a_wrong_word, FILES)))
def test_a_damaged_file_reads_or_gets_one_line(path, content):
    refusal(path, content)


def test_every_truncation_is_refused(path):
    for length in range(0, len(FILES[0]) - 3, 7):
        assert "truncated" in refusal(path, FILES[0][:length]) or length < 8


def changed(part, number, **fields):
    file = classifier()
    vars(getattr(file.graph, part)[number]).update(fields)
    return file.content()


def with_operator(op, **options):
    file = classifier()
    file.add(op, [0], **options)
    return file.content()


def claiming_tensors(count):
    import tflite

    vector = tflite.Model.GetRootAs(FILES[0]).Subgraphs(0)._tab
    place = vector.Vector(vector.Offset(4)) - 4
    return FILES[0][:place] + struct.pack("<I", count) + FILES[0][place + 4 :]


def scaled(*scales):
    return table("QuantizationParameters", scale=list(scales), zeroPoint=[0] * len(scales))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\3\4" * 9, "not a TFLite model"),
        (with_operator("CUSTOM", custom="MyOp\n"), "the custom operator 'MyOp_' is not supported"),
        (with_operator("CUSTOM", custom="edgetpu-custom-op"), "from before edgetpu_compiler"),
        (with_operator("RFFT2D"), "(RFFT2D 't8'): this operator is not supported"),
        (with_operator("WHILE"), "control flow"),
        (claiming_tensors(1 << 30), "its tables claim more than"),
        (changed("tensors", 0, shape=[1, 1 << 20, 1 << 20, 3]), "the limit is 268,435,456 elements"),
        (changed("tensors", 1, shape=[4000, 3, 3, 3]), "but its buffer has 108 bytes"),
        (changed("tensors", 1, buffer=99), "refers to buffer 99"),
        (changed("tensors", 1, quantization=scaled(0.1, 0.2)), "has 2 scales for axis 0"),
        (changed("tensors", 3, quantization=scaled(np.nan)), "not a positive, finite number"),
        (changed("tensors", 1, sparsity=table("SparsityParameters")), "sparse"),
        (changed("tensors", 0, type=5), "element type string"),
        (changed("tensors", 0, shape=[1, 6, 6, 5]), "(CONV_2D 'net.stem') does not fit its tensors"),
        (changed("operators", 0, inputs=[0, 77, 2]), "refers to tensor 77"),
        (changed("operators", 0, inputs=[3, 1, 2]), "no earlier operator gives its input 0"),
        (changed("operators", 0, builtinOptions=table("Conv2DOptions")), "StrideH and StrideW must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(path, content, cause):
    assert cause in refusal(path, content)


def test_a_file_that_fills_memory_is_refused_before_it_does(path):
    file = classifier()
    file.add("TILE", [0, file.constant([1, 1 << 14, 1 << 14, 1])])
    with pytest.raises(ModelError, match="too large to simulate"):
        hwsim.compile(file.save(path), "tflite")
