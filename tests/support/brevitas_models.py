"""Brevitas networks, and comparing one with hwsim layer by layer."""

import numpy as np
import torch
from brevitas import nn as qnn
from brevitas.proxy import ActQuantProxyFromInjector, TruncQuantProxyFromInjector
from brevitas.quant import Int32Bias
from torch import nn

import hwsim
from tests.support.pt2e import Difference


class Residual(nn.Module):
    def __init__(self, convolution, bits):
        super().__init__()
        self.body = nn.Sequential(*convolution(), qnn.QuantReLU(bit_width=bits, return_quant_tensor=True))
        self.out = qnn.QuantReLU(bit_width=bits, return_quant_tensor=True)

    def forward(self, x):
        return self.out(self.body(x).value + x.value)


class DigitsNet(nn.Module):
    def __init__(self, bits, batch_norm=False, integer_bias=False, width=8, **weight_options):
        super().__init__()
        options = {"weight_bit_width": bits, "bias_quant": Int32Bias if integer_bias else None, **weight_options}

        def convolution(channels=width, stride=1):
            layer = qnn.QuantConv2d(channels, width, 3, stride, 1, weight_scaling_per_output_channel=True, **options)
            return [layer, *[nn.BatchNorm2d(width)] * batch_norm]

        self.entry = qnn.QuantIdentity(return_quant_tensor=True)
        self.stem = nn.Sequential(*convolution(1, 2), qnn.QuantReLU(bit_width=bits, return_quant_tensor=True))
        self.blocks = nn.ModuleDict({"first": Residual(convolution, bits)})
        self.pool = qnn.TruncAvgPool2d(2, bit_width=bits)
        self.head = qnn.QuantLinear(width * 4, 10, **options)
        self.exit = qnn.QuantIdentity()

    def forward(self, images):
        x = self.pool(self.blocks["first"](self.stem(self.entry(images))))
        return self.exit(self.head(x.view(x.size(0), -1)))


def trained(model, images, labels, steps):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval()


def changed_weights(model, sim, x):
    """For each layer, how many of its codes in hwsim are not Brevitas' own."""
    trace, changed = sim.trace(x[:1]), {}
    for path, layer in model.named_modules():
        if hasattr(layer, "quant_weight"):
            ours, theirs = trace[path].weights, layer.quant_weight().int().numpy()
            codes = ours.values - ours.zero_point
            changed[path] = np.count_nonzero((codes.T if theirs.ndim == 2 else codes) != theirs)
    return changed


def differences(model, sim, x):
    """At each of Brevitas' quantizers, compare codes, and go on from hwsim's: so every layer has equal inputs."""
    tensors = [step.outputs for step in sim.trace(x).values() if isinstance(step.outputs, hwsim.QTensor)]
    found, paths = [], {module: path for path, module in model.named_modules()}

    def follow(quantizer, _, theirs):
        scale = theirs.scale.item()
        position = next(i for i, q in enumerate(tensors) if q.scale == scale and q.stored.size == theirs.value.numel())
        ours = tensors.pop(position)
        codes = (ours.values - ours.zero_point).reshape(theirs.shape)
        distance = np.abs(codes - (theirs.value / scale).round().numpy())
        found.append(Difference(paths[quantizer], distance.size, np.count_nonzero(distance), int(distance.max())))
        return theirs.set(value=torch.from_numpy(codes).contiguous().float() * scale)

    kinds = (ActQuantProxyFromInjector, TruncQuantProxyFromInjector)
    hooks = [x.register_forward_hook(follow) for x in paths if isinstance(x, kinds) and x.is_quant_enabled]
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return found
