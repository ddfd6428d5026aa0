"""Mixtures of experts: transformers' own, and hand-written ones."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import hwsim
from hwsim.compiler import compressed
from hwsim.explore.costs import costs
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from tests.support.networks import compiled, in_batches, relative_error

WIDE = {"inputs.format": "int16", "weights.format": "int16", "outputs.format": "int16", "accumulator.bits": 48}
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.3}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 3, "use_cache": False},
}
EXPERTS, CHOSEN, WIDTH = 4, 2, 8


@cache
def language_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], eos_token_id=None)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(64, (4, 12))
    return model, ids, hwsim.compile(model, hwsim.accelerator("int8", WIDE), [ids])


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_experts_follow_float_and_give_its_tokens(family):
    model, ids, sim = language_model(family)
    assert model.config._experts_implementation != "hwsim"
    assert relative_error(sim(ids).logits, model(ids).logits) < 2e-3
    assert torch.equal(sim.generate(ids[:2, :4], 5), model.generate(ids[:2, :4], max_new_tokens=5, do_sample=False))


def test_each_expert_is_a_layer_and_only_the_chosen_ones_count():
    _, ids, sim = language_model("mixtral")
    sim.reset()
    for _ in ("before any run", "after one"):
        experts = [layer for layer in sim.report().layers if ".experts." in layer.name]
        assert sum(layer.macs for layer in experts) == 12 * 2 * 3 * 16 * 24
        sim(ids)
    assert [layer.name.split(".experts.")[1] for layer in experts[:3]] == [
        "0.gate_up_proj",
        "0.down_proj",
        "1.gate_up_proj",
    ]
    assert len(sim.trace(ids[:1, :1], layers="*.experts").layers) == 2 * 2


def by_rows(m, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        rows, slot = torch.where(chosen == number)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])
    return out


def by_masks(m, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        share = (weights * (chosen == number)).sum(-1, keepdim=True)
        out[(chosen == number).any(-1)] += expert(x[(chosen == number).any(-1)]) * share[(chosen == number).any(-1)]
    return out


def by_scatter(m, x, weights, chosen):
    out = x
    for number, expert in enumerate(m.experts):
        rows = (chosen[:, 0] == number).nonzero().squeeze(1)
        out = out.scatter_add(0, rows[:, None].expand(-1, WIDTH), expert(x.index_select(0, rows)))
    return out


class Mixture(nn.Module):
    """Expert 0 is much louder than the others, and gets a token only if its first feature is large."""

    def __init__(self, combine):
        super().__init__()
        torch.manual_seed(0)
        self.combine, self.router = combine, nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.ReLU(), nn.Linear(12, WIDTH)) for _ in range(EXPERTS)
        )
        self.router.weight.data[0], self.router.bias.data[0] = 40 * torch.eye(WIDTH)[0], -32
        self.experts[0][0].weight.data *= 10

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        return self.combine(self, tokens, *self.router(tokens).softmax(-1).topk(CHOSEN)).reshape(x.shape)


@cache
def mixture(combine=by_rows):
    """The model, inputs that reach every expert, and a capture whose calibration never reaches expert 0."""
    model, x = Mixture(combine).eval(), torch.rand(48, 6, WIDTH) * 2 - 1
    calibration = x[(x[..., 0] < 0.7).all(1)]
    calibration[0, 0, 1:] = 1
    assert model.router(calibration).topk(CHOSEN).indices.min() > 0
    return model, x[:6], Capture(model, [torch.cat([calibration, calibration.flip(-1) * torch.arange(WIDTH).bool()])])


def on(preset, overrides=None):
    return simulation(mixture()[2], hwsim.accelerator(preset, overrides))


@pytest.mark.parametrize("combine", [by_rows, by_masks, by_scatter])
def test_a_hand_written_loop_follows_float_in_an_expert_that_calibration_missed(combine):
    model, x, capture = mixture(combine)
    sim = simulation(capture, hwsim.accelerator("int8", WIDE | {"inputs.headroom": 2, "outputs.headroom": 2}))
    assert len(sim.trace(x)["experts.0.0"].accumulators) > 0
    assert relative_error(sim(x), model(x)) < 2e-3
    assert min(sim.sqnr(x).values()) > 50


def test_the_simulated_logits_choose_the_experts():
    model, x, _ = mixture()
    trace = on("int8", {"layers.router.weights.format": "int2"}).trace(x)
    chosen = np.argsort(-trace["router"].outputs.dequantize(), kind="stable")[:, :CHOSEN]
    rows = [len(trace[name].accumulators) if (name := f"experts.{e}.0") in trace else 0 for e in range(EXPERTS)]
    assert rows == np.bincount(chosen.ravel(), minlength=EXPERTS).tolist()
    assert rows != model.router(x).topk(CHOSEN).indices.flatten().bincount(minlength=EXPERTS).tolist()


def test_counts_are_the_mean_of_the_samples_run_alone():
    x, sim = mixture()[1][:4], on("int8", {"accumulator.bits": 14, "accumulator.overflow": "saturate"})
    alone = []
    for sample in x:
        sim.reset()
        sim(sample[None])
        alone.append((sim.report().cycles, sim.report().overflows, costs(sim).total.weight_traffic_bits))
    sim.reset()
    sim(x)
    report, (cycles, overflows, traffic) = sim.report(), np.sum(alone, 0)
    assert report.macs == costs(sim).total.macs == 6 * (WIDTH * EXPERTS + CHOSEN * 2 * WIDTH * 12)
    assert (report.overflows, costs(sim).total.weight_traffic_bits) == (overflows, traffic / 4)
    assert overflows > 0
    assert report.cycles == pytest.approx(cycles / 4, abs=EXPERTS)


def test_an_idle_expert_costs_nothing_and_its_trace_says_why():
    x, sim = mixture()[1].clamp(max=0.5), on("int8")
    sim(x)
    idle = sim.report().layers[1]
    assert (idle.name, idle.macs, idle.cycles, idle.observed_bits) == ("experts.0.0", 0, 0, None)
    assert costs(sim).layers[1].bits_stored > 0 == costs(sim).layers[1].weight_traffic_bits
    with pytest.raises(hwsim.HwsimError, match="no token of these samples went to its expert"):
        sim.trace(x)["experts.0.0"]


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("int8", {"layers.experts.1.weights.format": "int4"}), ("int8", {"inputs.dynamic": True}), ("pcm", None)],
)
def test_results_survive_saving_and_do_not_depend_on_the_batch(preset, overrides, tmp_path):
    x, sim = mixture()[1], on(preset, overrides)
    sim.save(tmp_path / "experts.hwsim")
    assert torch.equal(in_batches(hwsim.load(tmp_path / "experts.hwsim"), x, 4), sim(x))
    assert relative_error(sim(x), mixture()[0](x)) < 0.5


@pytest.mark.parametrize("method", ["gptq", "smoothquant", "bias_correction", "adaround:steps=5", "qdrop:steps=5"])
def test_methods_keep_an_expert_that_calibration_missed(method):
    model, x, capture = mixture()
    sim = compressed(capture.copy(), hwsim.accelerator("int8", {"inputs.headroom": 2, "outputs.headroom": 2}), [method])
    assert relative_error(sim(x), model(x)) < 0.1


def if_any(m, x, weights, chosen):
    return m.experts[0](x) if (chosen == 0).any() else x


def mean_of_rows(m, x, weights, chosen):
    return x + m.experts[1](x[chosen[:, 0] == 1]).mean(0)


@pytest.mark.parametrize("combine", [if_any, mean_of_rows])
def test_other_uses_of_the_routing_are_refused_with_the_remedy(combine):
    with pytest.raises(hwsim.HwsimError, match=r"depends on a tensor's values.*index_add_"):
        compiled(Mixture(combine), torch.randn(2, 3, WIDTH))
