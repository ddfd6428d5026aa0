"""Each kind of operation compiles, and at 16 bits follows its float self closely."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hwsim
from tests.support.networks import Function, compiled, relative_error, with_statistics

WIDE = {
    "inputs.format": "int16",
    "inputs.calibration": "minmax",
    "weights.format": "int16",
    "outputs.format": "int20",
    "accumulator.bits": 48,
}
IMAGES, SIGNAL, TOKENS, VECTORS = (4, 4, 9, 10), (4, 4, 13), (4, 6, 8), (4, 8)


def after_conv(function, **parts):
    return Function(lambda m, x: function(m, m.conv(x)), conv=nn.Conv2d(4, 6, 3), **parts)


def after_linear(function, **parts):
    return Function(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(8, 8), **parts)


def pools(x):
    results = [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), (2, 2), (1, 0), ceil_mode=True),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, 1),
        F.max_pool1d(x.flatten(2), 3),
        F.avg_pool1d(x.flatten(2), 4),
        x.mean((2, 3)),
        x.sum(1, keepdim=True),
    ]
    return torch.cat([y.flatten(1) for y in results], 1)


def moves(x):
    left, right = x.chunk(2, 1)
    results = [
        x.permute(0, 2, 3, 1)[:, 1::2, -3:],
        torch.stack([right, left], 2).flip(-1).roll(2, 3),
        x.unbind(1)[2].repeat(1, 2, 1),
        x[:, [0, 5, 2]],
        F.pad(x, (1, 2, -1, 0)),
        F.interpolate(x, scale_factor=2),
        F.pixel_shuffle(x[:, :4], 2),
        x.unfold(2, 3, 2),
        x.diagonal(1, 2, 3),
    ]
    return torch.cat([y.flatten(1) for y in results], 1)


def activations(x):
    functions = [F.gelu, F.silu, F.sigmoid, F.tanh, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu, F.mish]
    functions += [
        F.softplus,
        torch.erf,
        torch.sin,
        torch.cos,
        torch.abs,
        lambda v: F.gelu(v, approximate="tanh"),
    ]
    functions += [lambda v: F.log_softmax(v, 1), lambda v: v**3, lambda v: (v * v + 1) ** 0.3, lambda v: 2**v]
    functions += [lambda v: F.normalize(v, dim=-1), lambda v: v / v.std(-1, keepdim=True), lambda v: 1 - v]
    return torch.stack([function(x) for function in functions])


def heads(x):
    return x.unflatten(-1, (4, 2)).transpose(1, 2)


def attention(**options):
    return after_linear(lambda m, x: F.scaled_dot_product_attention(heads(x), heads(x), heads(x), **options))


def assigned(m, x):
    y = torch.zeros_like(x)
    y[:, 1:4] = x[:, :3]
    y[:, -1] += x[:, 0]
    return y.masked_fill(x > 5, 1.0)


# name: (model, input shape, layers on the array, whether it stays in integers)
CASES = {
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), IMAGES, 1, True),
    "depthwise": (
        lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ReLU6(), nn.Conv2d(4, 8, 3, groups=4)),
        IMAGES,
        2,
        True,
    ),
    "same padding": (lambda: nn.Conv2d(4, 3, (4, 3), padding="same"), IMAGES, 1, True),
    "padding modes": (
        lambda: nn.Sequential(
            *(nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode) for mode in ("reflect", "replicate", "circular"))
        ),
        IMAGES,
        3,
        False,
    ),
    "conv1d": (
        lambda: nn.Sequential(
            nn.Conv1d(4, 6, 3, 2, 2, 2), nn.BatchNorm1d(6), nn.ReLU(), nn.Conv1d(6, 6, 2, padding="same", groups=6)
        ),
        SIGNAL,
        2,
        True,
    ),
    "lone image": (lambda: nn.Sequential(nn.Conv2d(4, 2, 3), nn.MaxPool2d(2)), TOKENS, 1, True),
    "mlp": (
        lambda: nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 1)),
        VECTORS,
        2,
        True,
    ),
    "pre-activation": (
        lambda: after_conv(lambda m, x: x + m.second(m.bn(x).relu()), bn=nn.BatchNorm2d(6), second=nn.Conv2d(6, 6, 1)),
        IMAGES,
        2,
        True,
    ),
    "norm across tokens": (lambda: after_linear(lambda m, x: m.bn(x), bn=nn.BatchNorm1d(6)), TOKENS, 1, True),
    "input in a residual": (
        lambda: Function(lambda m, x: torch.sub(x, m.fc(x), alpha=2), fc=nn.Linear(8, 8)),
        VECTORS,
        1,
        True,
    ),
    "shared layer": (lambda: after_linear(lambda m, x: m.fc(m.fc(x).clamp(-0.2, 0.5))), VECTORS, 3, True),
    "integer pools": (lambda: after_conv(lambda m, x: pools(x)), IMAGES, 1, False),
    "float pools": (lambda: after_conv(lambda m, x: pools(x.tanh())), IMAGES, 1, False),
    "moves": (lambda: after_conv(lambda m, x: moves(x)), IMAGES, 1, True),
    "float moves": (lambda: after_conv(lambda m, x: moves(x.tanh())), IMAGES, 1, False),
    "bilinear upsampling": (
        lambda: after_conv(lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear")),
        IMAGES,
        1,
        False,
    ),
    "activations": (lambda: after_linear(lambda m, x: activations(x)), TOKENS, 1, False),
    "norms": (
        lambda: after_conv(
            lambda m, x: m.group(x) + m.rms(x) + m.layer(x) + m.prelu(x) + m.instance(x),
            group=nn.GroupNorm(2, 6),
            rms=nn.RMSNorm(8),
            layer=nn.LayerNorm([7, 8]),
            prelu=nn.PReLU(6),
            instance=nn.InstanceNorm2d(6),
        ),
        IMAGES,
        1,
        False,
    ),
    "squeeze and excite": (
        lambda: after_conv(lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid(), gate=nn.Conv2d(6, 6, 1)),
        IMAGES,
        2,
        False,
    ),
    "boolean assignment": (
        lambda: after_linear(lambda m, x: x.index_put((x < 0,), torch.tensor(0.0))),
        TOKENS,
        1,
        False,
    ),
    "class mask": (
        lambda: after_linear(lambda m, x: (x + torch.tensor([0] * 7 + [-1e9])).softmax(-1)),
        VECTORS,
        1,
        False,
    ),
    "epsilon": (
        lambda: after_linear(lambda m, x: (x.relu() + 1e-9).log() + x.clamp(min=1e-9).log()),
        VECTORS,
        1,
        False,
    ),
    "norm and length": (
        lambda: after_linear(lambda m, x: torch.linalg.norm(x, dim=-1) / x.shape[1] ** 0.5),
        TOKENS,
        1,
        False,
    ),
    "clamp past the range": (lambda: after_linear(lambda m, x: x.clamp(min=50) * x), VECTORS, 1, False),
    "assignment": (lambda: after_linear(assigned), TOKENS, 1, False),
    "weights on the right": (
        lambda: Function(lambda m, x: (x @ m.w + m.v) @ m.v, w=torch.randn(8, 5), v=torch.randn(5)),
        TOKENS,
        2,
        True,
    ),
    "weights on the left": (
        lambda: Function(lambda m, x: m.v @ (m.w @ x), w=torch.randn(5, 6), v=torch.randn(5)),
        TOKENS,
        2,
        True,
    ),
    "addmm": (
        lambda: Function(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(8, 5), b=torch.randn(5)),
        VECTORS,
        1,
        True,
    ),
    "einsum": (
        lambda: after_linear(
            lambda m, x: torch.einsum("bik,bjk->bij", x, torch.einsum("bik,kj->bij", x, m.w)), w=torch.randn(8, 8)
        ),
        TOKENS,
        3,
        True,
    ),
    "attention": (attention, TOKENS, 3, False),
    "causal attention": (lambda: attention(is_causal=True, scale=2.0), TOKENS, 3, False),
    "masked attention": (lambda: attention(attn_mask=torch.full((6, 6), -1e30).triu(2)), TOKENS, 3, False),
    "a row with nothing to attend to": (
        lambda: attention(attn_mask=torch.ones(6, 6, dtype=torch.bool).tril(-1)),
        TOKENS,
        3,
        False,
    ),
    "grouped queries": (
        lambda: after_linear(
            lambda m, x: F.scaled_dot_product_attention(heads(x), heads(x)[:, :2], heads(x)[:, 2:], enable_gqa=True)
        ),
        TOKENS,
        3,
        False,
    ),
    "multihead attention": (
        lambda: Function(lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(8, 2, batch_first=True)),
        TOKENS,
        4,
        False,
    ),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS, 6, False),
    "sequence first": (lambda: nn.TransformerEncoderLayer(8, 2, 16), TOKENS, 6, False),
    "lstm": (lambda: Function(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 4, batch_first=True)), (4, 3, 8), 2, False),
    "lstm cell": (
        lambda: Function(lambda m, x: m.cell(x, m.cell(x, (x, x)))[0], cell=nn.LSTMCell(8, 8)),
        VECTORS,
        4,
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_follows_float(case):
    build, shape, layers, is_integer = CASES[case]
    model, x = with_statistics(build()), torch.randn(shape)
    sim = compiled(model, x, WIDE)
    assert relative_error(sim(x), model(x)) < 1e-3
    report = sim.report()
    assert len(report.layers) == layers
    assert not (is_integer and report.float_ops)


@pytest.mark.parametrize(
    "case", ["conv1d", "integer pools", "moves", "activations", "causal attention", "weights on the left"]
)
def test_survives_saving_and_the_reference(case, tmp_path):
    build, shape, *_ = CASES[case]
    x = torch.randn(shape)
    sim = compiled(with_statistics(build()), x, {"inputs.symmetric": False, "outputs.symmetric": False})
    sim.save(tmp_path / "p.hwsim")
    assert torch.equal(hwsim.load(tmp_path / "p.hwsim", kernels="reference")(x), sim(x))
    assert min(sim.sqnr(x).values()) > 15


def test_a_mask_that_calibration_never_saw_still_masks():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8)

        def forward(self, x, mask):
            return (self.fc(x) + mask).softmax(-1)

    x, mask = torch.randn(VECTORS), torch.zeros(VECTORS)
    sim = hwsim.compile(Masked(), "int8", [{"x": x, "mask": mask}])
    mask[:, 3] = torch.finfo(torch.float32).min
    assert (sim(x, mask)[:, 3] == 0).all()


def tiny(name, **sizes):
    import transformers

    config = getattr(transformers, f"{name}Config")(**sizes)
    task = (
        "SequenceClassification"
        if name == "Bert"
        else "CausalLM"
        if name in ("GPT2", "Llama")
        else "ImageClassification"
    )
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


TEXT = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "use_cache": False,
}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Bert", {"intermediate_size": 32}),
        ("GPT2", {}),
        ("Llama", {"intermediate_size": 32, "num_key_value_heads": 2}),
    ],
)
def test_text_models_take_other_lengths_and_masks(name, sizes):
    model = tiny(name, **TEXT, **sizes)
    ids = torch.randint(50, (16, 9))
    mask = (torch.arange(9) < torch.randint(3, 10, (16, 1))).long()
    batches = [{"input_ids": ids[:, :n], "attention_mask": mask[:, :n], "labels": ids} for n in (9, 5)]
    sim = hwsim.compile(model, hwsim.accelerator("int8", WIDE), batches)
    for inputs in ({"input_ids": ids[:rows, :n], "attention_mask": mask[:rows, :n]} for rows, n in ((3, 9), (1, 5))):
        assert relative_error(sim(**inputs).logits, model(**inputs).logits) < 2e-3
    assert sim.report().samples == 4


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (
            "Swin",
            {
                "image_size": 32,
                "patch_size": 2,
                "embed_dim": 8,
                "depths": [2, 1],
                "num_heads": [2, 2],
                "window_size": 4,
            },
        ),
        (
            "ConvNext",
            {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
        ),
    ],
)
def test_other_image_models(name, sizes):
    model, x = tiny(name, **sizes), torch.randn(3, 3, 32, 32)
    assert relative_error(compiled(model, x, WIDE)(x[:1]).logits, model(x[:1]).logits) < 2e-3
