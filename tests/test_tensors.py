"""Tensors as people hold them, and the modes that they leave torch in."""

from contextlib import contextmanager

import pytest
import torch

import hwsim
from hwsim.compress import prepare
from tests.support.fake_device import DEVICE, Elsewhere, Transfers
from tests.support.tensor_calls import (
    CALLS,
    CHIP,
    EXPORTING_CALLS,
    KINDS,
    A,
    as_given,
    model,
    plain,
    sim,
    strided,
    trainable,
)


@pytest.mark.parametrize("name", CALLS)
def test_the_way_a_tensor_is_held_changes_no_result(name):
    call = CALLS[name]
    found = {kind: plain(call(held)) for kind, held in KINDS.items()}
    with Transfers():
        found["elsewhere"] = plain(call(Elsewhere))
    assert found == dict.fromkeys(found, plain(call(as_given)))


@pytest.mark.parametrize("name", EXPORTING_CALLS)
def test_nor_does_the_way_a_model_is_held(name):
    call = EXPORTING_CALLS[name]
    with Transfers():
        elsewhere = plain(call(lambda x: Elsewhere(strided(KINDS["bf16"](x)))))
    assert elsewhere == plain(call(lambda x: KINDS["with gradients"](KINDS["fp16"](x)))) == plain(call(as_given))


def test_strided_tensors_are_not_contiguous():
    assert not any(strided(x).is_contiguous() for x in (A, A[0], A[None]))


@pytest.mark.parametrize("module", [sim, trainable])
def test_a_result_is_in_float32_on_the_device_of_the_input(module):
    with Transfers():
        result = module()(Elsewhere(A.half()))
    assert (result.device, result.dtype) == (DEVICE, torch.float32)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("rounding", ["gptq", "qdrop:steps=2"])
def test_the_modes_of_the_caller_change_no_result(rounding):
    def results(own):
        methods = ["smoothquant", rounding]
        learner = prepare(own, CHIP, [A], quantizer="lsq", methods=methods)
        return learner, plain(learner(A)), plain(hwsim.compile(learner)(A)), sim().sqnr(A)

    _, *expected = results(model())
    with torch.inference_mode():
        own = model()
        with torch.autocast("cpu"), torch.device("meta"), default_dtype(torch.float64):
            learner, *found = results(own)
    assert found == expected
    learner(A).sum().backward()
    assert learner.layers.get_submodule("0").weight.grad.any()
