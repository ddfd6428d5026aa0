"""Small models and helpers for the tests of whole networks."""

import hashlib

import torch
from torch import nn

import hwsim


class Function(nn.Module):
    """A model from a function, which gets the module and so its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def with_statistics(model):
    """BatchNorm as after training, with factors of both signs."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            module.weight.data.normal_(0.5, 1)
            module.bias.data.normal_(0, 0.3)
    return model.eval()


def compiled(model, x, overrides=None, preset="int8"):
    return hwsim.compile(model, hwsim.accelerator(preset, overrides), calibration=[x])


def relative_error(simulated, expected):
    assert simulated.shape == expected.shape
    return float((simulated - expected).detach().norm() / expected.detach().norm())


def digest(logits):
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()


def in_batches(sim, x, size):
    return torch.cat([sim(x[i : i + size], first_sample=i) for i in range(0, len(x), size)])
