"""Quantizing with torch.ao, and comparing a fake-quantized model with hwsim layer by layer."""

import contextlib
import copy
import warnings

import numpy as np
import torch
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import hwsim
from tests.support.pt2e import Difference


@contextlib.contextmanager
def engine(name):
    """Without torch's warnings that all of this is deprecated."""
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, name
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.backends.quantized.engine = before


def calibrated(model, batches):
    with torch.no_grad():
        for batch in batches:
            model(batch)
    return model


def converted_by_fx(model, batches, backend, convert=quantize_fx.convert_fx):
    with engine(backend):
        mapping = ao.get_default_qconfig_mapping(backend)
        return convert(calibrated(quantize_fx.prepare_fx(copy.deepcopy(model).eval(), mapping, (batches[0],)), batches))


def converted_eagerly(model, batches, backend, qconfig=None):
    with engine(backend):
        model.qconfig = qconfig or ao.get_default_qconfig(backend)
        return ao.convert(calibrated(ao.prepare(model.eval()), batches))


def qat_config(bits, quantizer=ao.FakeQuantize):
    half = 1 << (bits - 1)
    return ao.QConfig(
        activation=quantizer.with_args(observer=ao.MovingAverageMinMaxObserver, quant_min=0, quant_max=2 * half - 1),
        weight=quantizer.with_args(
            observer=ao.MovingAveragePerChannelMinMaxObserver,
            quant_min=-half,
            quant_max=half - 1,
            dtype=torch.qint8,
            qscheme=torch.per_channel_symmetric,
        ),
    )


def trained_by_fx(model, qconfig, images, labels, steps):
    """Its observers are left on."""
    with engine("qnnpack"):
        mapping = ao.QConfigMapping().set_global(qconfig)
        model = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), mapping, (images[:2],))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        rows = torch.arange(32 * step, 32 * step + 32) % len(images)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval()


def _is_fake_quantizer(module):
    return hasattr(module, "fake_quant_enabled")


def followed(model, sim, x):
    """Each activation's codes beside hwsim's, from which the model then goes on; and each layer's weight codes."""
    tensors = [(name, step.outputs) for name, step in sim.trace(x).items() if isinstance(step.outputs, hwsim.QTensor)]
    model, found, weights = copy.deepcopy(model), {}, {}

    def keep_weights(path, quantizer, values):
        scale = quantizer.scale.detach().reshape(-1, *(1,) * (values.ndim - 1))
        weights[path.removesuffix(".weight_fake_quant")] = (values / scale).round().numpy(), scale.ravel().numpy()

    def follow(quantizer, theirs):
        scale = quantizer.scale.item()
        name, ours = next((name, q) for name, q in tensors if q.scale == scale and q.stored.size == theirs.numel())
        steps = (ours.values - ours.zero_point).reshape(theirs.shape)
        distance = np.abs(steps - (theirs / scale).round().numpy())
        found.setdefault(name, Difference(name, distance.size, np.count_nonzero(distance), int(distance.max())))
        return torch.from_numpy(steps).float() * scale

    for path, module in model.named_modules():
        if _is_fake_quantizer(module):
            getattr(module, "static_enabled", module.observer_enabled)[0] = 0
            if path.endswith("weight_fake_quant"):
                module.register_forward_hook(lambda module, _, out, path=path: keep_weights(path, module, out))
            else:
                module.register_forward_hook(lambda module, _, out: follow(module, out))
    with torch.no_grad():
        model(x)
    return list(found.values()), weights


def changed_weights(sim, x, weights):
    """The layers whose codes or scales are not those that `followed` found."""
    trace, changed = sim.trace(x[:1]), []
    for layer in sim.report().layers:
        ours, (codes, scales) = trace[layer.name].weights, weights[layer.name]
        steps = ours.values - ours.zero_point
        same = np.array_equal(steps.T if layer.kind == "linear" else steps, codes)
        if not (same and (ours.scale.ravel() == scales).all()):
            changed.append(layer.name)
    return changed
