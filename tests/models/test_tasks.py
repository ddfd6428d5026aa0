"""Each kind of task, through `evaluate`, `sweep`, `size`, error sources, chips and shards alike."""

import math
import pickle
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

import hwsim
from hwsim.errors import DataError
from hwsim.explore.error_sources import error_sources
from hwsim.explore.shards import Total, cut, run_shard
from hwsim.explore.sizing import size
from hwsim.explore.sweep import sweep
from hwsim.models.chips import evaluate_chips
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import evaluate, float_results
from hwsim.models.task import limit_new_tokens, task_for
from tests.support.families import TEXT
from tests.support.networks import Function

WIDE = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48}
NEW_TOKENS = 4


def language():
    config = transformers.LlamaConfig(num_attention_heads=2, **TEXT)
    return transformers.LlamaForCausalLM(config), torch.randint(50, (4, 8))


def text2text():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, tie_word_embeddings=False, **sizes)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": torch.randint(2, 50, (4, 6))}


def experts():
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=1, num_local_experts=8, **TEXT)
    return transformers.MixtralForCausalLM(config), torch.randint(50, (4, 3))


def recurrent():
    return Function(lambda m, x: m.lstm(x)[0][:, -1], lstm=torch.nn.LSTM(4, 8, batch_first=True)), torch.randn(4, 5, 4)


@cache
def made(build):
    torch.manual_seed(0)
    model, inputs = build()
    sim = hwsim.compile(model.eval(), hwsim.accelerator("int8", WIDE), [inputs])
    if build is text2text:
        limit_new_tokens(sim.program.metadata, NEW_TOKENS)
    return SimpleNamespace(model=model, sim=sim, inputs=inputs, data=Dataset.from_arrays(inputs))


def without_seconds(evaluation):
    document = evaluation.to_dict()
    return document | {side: document[side] | {"seconds": 0} for side in ("float", "simulated")}


def test_perplexity_is_the_model_s_own_loss():
    x = made(language)
    found, loss = evaluate(x.sim, x.data, x.model), x.model(x.inputs, labels=x.inputs).loss.item()
    assert found.float_model.score == pytest.approx(math.exp(loss), rel=1e-5)
    assert found.simulated.score == pytest.approx(math.exp(loss), rel=1e-2)
    assert (found.metric.name, found.tokens, found.sqnr_db > 40) == ("perplexity", 4 * 7, True)


def test_a_generator_is_scored_on_its_text_and_counted_by_the_request():
    x = made(text2text)
    found = evaluate(x.sim, x.data, x.model)
    assert (found.metric.name, found.simulated.score, found.has_labels, found.sqnr_db > 40) == ("rouge", 1, False, True)
    assert found.report.request.count == found.report.samples == 4
    with pytest.raises(DataError, match="no tokenizer"):
        evaluate(x.sim, Dataset.from_arrays(x.inputs, ["a"] * 4), x.model)


@pytest.mark.parametrize("build", [language, text2text, experts, recurrent])
def test_shards_add_up_to_the_whole(build):
    x = made(build)
    task = task_for(x.sim.program, x.data)
    exact = float_results(x.model, x.sim, task)
    total = Total(x.sim, task, exact)
    for shard in reversed(list(cut(x.sim, task, exact, 2, 16))):
        total.add(shard.samples_before, pickle.loads(pickle.dumps(run_shard(x.sim, shard))))
    assert total.is_whole
    assert without_seconds(total.evaluation()) == without_seconds(evaluate(x.sim, task, exact))


@pytest.mark.parametrize("build", [language, text2text, experts, recurrent])
def test_sizing_and_error_sources(build):
    x = made(build)
    found = size(x.sim, x.data)
    assert found.metric == evaluate(x.sim, x.data).metric.name or build is recurrent
    assert found.holds
    assert all(layer.chosen <= layer.proven < 48 for layer in found.layers if layer.proven)
    never_run = [layer for layer in found.layers if layer.observed is None]
    assert bool(never_run) == (build is experts)
    assert all(layer.chosen == layer.proven for layer in never_run)
    errors = error_sources(x.sim, x.data)
    assert sorted(layer.rank for layer in errors) == [*range(1, len(found.layers) + 1)]
    assert all(layer.total_db > 50 for layer in errors if "experts" not in layer.name or layer.total_db)


def test_a_sweep_of_a_generator_weighs_the_cycles_of_a_whole_request():
    x = made(text2text)
    found = sweep(
        x.model, x.sim.chip, {"accumulator.bits": [20, 48]}, x.data, [x.inputs], metadata=x.sim.program.metadata
    )
    narrow, wide = found.points
    assert narrow["simulated"]["score"] < wide["simulated"]["score"] == 1
    assert wide["cost_figures"]["cycles"] == wide["request"]["total"]["cycles"] > wide["cycles"]


@pytest.mark.filterwarnings("ignore:no operation")
def test_ctc_merges_repeats_before_it_drops_blanks():
    facts = {"kind": "ctc", "vocabulary": ["_", "|", "a", "l"], "blank": 0, "space": "|"}
    sim = hwsim.compile(torch.nn.Identity(), "int8", [logits := torch.eye(4)[None, [2, 2, 3, 0, 3, 3, 1, 0, 2, 1]]])
    sim.program.metadata["task"] = facts
    found = evaluate(sim, Dataset.from_arrays(logits.repeat(2, 1, 1), ["All, a!", "al a"]))
    assert (found.metric.name, found.simulated.score) == ("wer", 1 / 4)


@pytest.mark.filterwarnings("ignore:no operation")
def test_a_mean_embedding_leaves_out_padding():
    class Encoder(torch.nn.Module):
        def forward(self, x, attention_mask):
            return x + 0 * attention_mask[..., None]

    model = Encoder()
    inputs = {"x": torch.tensor([[[1.0, 0], [0, 1], [9, 9]]] * 2), "attention_mask": torch.tensor([[1, 1, 0]] * 2)}
    sim = hwsim.compile(model, "int8", [inputs])
    sim.program.metadata["task"] = {"kind": "embedding", "pooling": "mean"}
    task = task_for(sim.program, Dataset.from_arrays(inputs))
    assert task.in_float(model, sim, next(task.groups(2))).embeddings.tolist() == [[0.5, 0.5]] * 2


def test_chips_are_compared_by_the_task_s_own_metric():
    model, x = torch.nn.Linear(32, 3), torch.randn(8, 32)
    sim = hwsim.compile(model, hwsim.accelerator("pcm"), [x])
    found = evaluate_chips(sim, Dataset.from_arrays(x), 3, float_model=model)
    each = [evaluate(sim.on({"seed": seed}), Dataset.from_arrays(x), model).sqnr_db for seed in found.seeds]
    assert (found.metric.name, found.scores, len(set(each))) == ("sqnr_db", each, 3)
