"""Every public call that takes tensors. Each is given a function that changes how a tensor is held, not its values."""

import copy
from functools import cache

import numpy as np
import torch
from torch import nn

import hwsim
from hwsim.compress import prepare, prune
from hwsim.compress.pruning import weight_mask
from hwsim.explore.sweep import sweep
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import evaluate
from hwsim.verify.fitting import fit

_random = torch.Generator().manual_seed(0)
A, B, C, IMAGES, FILTERS = (
    torch.randint(-8, 8, shape, generator=_random).float()
    for shape in [(6, 8), (8, 4), (6, 4), (2, 2, 4, 4), (3, 2, 3, 3)]
)
CODES, LABELS, SUMS = (A + 8).byte(), torch.arange(6) % 4, torch.arange(-64.0, 64).repeat(4)
CHIP, FP8 = hwsim.accelerator("int8"), hwsim.get_format("fp8_e4m3")
DATA = Dataset.from_arrays(A.numpy(), LABELS.numpy())


def strided(x):
    backwards = tuple(range(x.ndim))[::-1]
    return torch.stack([x.permute(backwards)] * 2, -1)[..., 0].permute(backwards)


def of_floats(change):
    return lambda x: change(x) if x.is_floating_point() else x


def as_given(x):
    return x


KINDS = {
    "strided": strided,
    "fp16": of_floats(torch.Tensor.half),
    "bf16": of_floats(torch.Tensor.bfloat16),
    "with gradients": of_floats(lambda x: x.clone().requires_grad_()),
}


@cache
def _model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)).eval()
    for x in model.parameters():  # Numbers that bfloat16 holds.
        x.data = torch.randint(-32, 32, x.shape, generator=torch.Generator().manual_seed(x.numel())) / 32
    return model


def model(held=as_given):
    own = copy.deepcopy(_model())
    for module in own.modules():
        for name, x in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(held(x.detach())))
        for name, x in module.named_buffers(recurse=False):
            setattr(module, name, held(x).detach())
    return own


@cache
def sim():
    return hwsim.compile(model(), CHIP, [A])


@cache
def trainable():
    return prepare(model(), CHIP, [A]).eval()


def _decoded(codes, fmt):
    return fmt.decode(codes)


def _scores(evaluation):
    return evaluation.output_sha256, evaluation.simulated.top1, evaluation.agreement


def _pruned(held):
    prune(own := model(held), "2:4")
    return own[0].weight


def _swept(held):
    result = sweep(model(held), CHIP, {"accumulator.bits": [20]}, DATA, [held(A)])
    return result.points[0]["output_sha256"], result.float_model["top1"]


CALLS = {
    "encode": lambda held: FP8.encode(held(A)),
    "decode": lambda held: FP8.decode(held(CODES)),
    "quantize": lambda held: hwsim.quantize(held(A), "mxfp4").dequantize(),
    "quantize with a scale": lambda held: hwsim.quantize(held(A), "int4", scale=held(torch.tensor([0.5]))).codes,
    "QTensor": lambda held: hwsim.QTensor(
        held(CODES), "int4", held(C[:, :1] + 9), held(CODES[:, :1] // 4), (1, 8)
    ).dequantize(),
    "Codebook": lambda held: hwsim.Codebook(held(torch.tensor([-1, 0, 0.5, 2]))).encode(A),
    "pack": lambda held: list(hwsim.pack(held(CODES), 4)),
    "unpack": lambda held: hwsim.unpack(held(CODES), 4),
    "to_numpy": lambda held: hwsim.to_numpy(held(CODES), "int8"),
    "to_torch": lambda held: hwsim.to_torch(held(CODES), FP8),
    "codes_of": lambda held: _decoded(*hwsim.codes_of(held(A))),
    "matmul": lambda held: CHIP.matmul(held(A), held(B), held(C)).values,
    "float matmul": lambda held: hwsim.accelerator("fp16").matmul(held(A), held(B), held(C)).values,
    "conv2d": lambda held: CHIP.conv2d(held(IMAGES), held(FILTERS), held(C[:3, :1, None])).values,
    "requantize": lambda held: CHIP.requantize(CHIP.matmul(A, B), held(C[0] / 64 + 0.25), held(torch.tensor(3))).codes,
    "conductances": lambda held: hwsim.accelerator("pcm").conductances(held(B)),
    "identify": lambda held: hwsim.identify(held(A), held(B), held(A @ B + C), held(C)).matched,
    "fit": lambda held: fit({"ideal": held(SUMS), "code": held((SUMS + 64) // 12)}, "xnor-sram").gain,
    "sim": lambda held: sim()(held(A)),
    "trace": lambda held: sim().trace(held(A))["3"].accumulators,
    "trace_samples": lambda held: sim().trace_samples([(2, held(A[:1]))])["3"].accumulators,
    "sqnr": lambda held: list(sim().sqnr(held(A)).values()),
    "substituting": lambda held: sim().substituting({"0": held(A + 8)})(A),
    "training": lambda held: trainable()(held(A)),
    "weight_mask": lambda held: weight_mask(held(A), "2:4"),
    "prune": _pruned,
    "Dataset": lambda held: _scores(evaluate(sim(), Dataset.from_arrays(held(A), held(LABELS)))),
    "evaluate": lambda held: _scores(evaluate(sim(), DATA, model(held))),
}
EXPORTING_CALLS = {
    "compile": lambda held: hwsim.compile(model(held), CHIP, [(held(A), held(LABELS))], methods="gptq")(A),
    "prepare": lambda held: prepare(model(held), CHIP, [held(A)]).compile()(A),
    "sweep": _swept,
}


def plain(result):
    """As nested lists."""
    return (result.detach().cpu().double() if isinstance(result, torch.Tensor) else np.asarray(result)).tolist()
