"""Causal language models: the KV cache, generation, perplexity and the harness's adapter."""

import json
import math
from functools import cache

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import hwsim
from hwsim.cli import main
from hwsim.compiler import compressed
from hwsim.engine.backend import backend_named
from hwsim.errors import DataError, ModelError, OperandError, SpecError
from hwsim.frontend.capture import Capture
from hwsim.frontend.generation import Sampler
from hwsim.frontend.pipeline import simulation
from hwsim.models.corpus import windows_of
from hwsim.models.perplexity import perplexity
from hwsim.models.tokenizer import Tokenizer

CONTEXT, WORDS = 24, ["</s>", "<s>", "?", *(f"w{i}" for i in range(37))]
IDS = torch.randint(3, len(WORDS), (4, CONTEXT), generator=torch.Generator().manual_seed(0))
TEXT = " ".join(WORDS[i] for i in IDS.flatten())
SHARED = {"vocab_size": len(WORDS), "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 0}
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
LLAMA |= SHARED | {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = SHARED | {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": CONTEXT}
NO_END = {"eos_token_id": []}


@cache
def model_of(family):
    torch.manual_seed(0)
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).bfloat16()
    if family == "sliding":
        config = transformers.MistralConfig(**LLAMA | {"num_hidden_layers": 2}, sliding_window=6)
        return transformers.MistralForCausalLM(config).eval()
    changes = {"use_cache": False, "n_layer": 0} if family == "no cache" else {}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2 | changes)).eval()


@cache
def capture_of(family):
    # One long row, which has to be cut to the context.
    capture = Capture(model_of(family), [IDS] if family == "no cache" else [IDS.reshape(1, -1)])
    capture.keep_batches()
    return capture


def compiled(family, preset="int8-llm", changes=None):
    return simulation(capture_of(family), hwsim.accelerator(preset, changes))


def float_logits(family, ids):
    model = model_of(family)
    with torch.no_grad():
        weights = {name: x.float() for name, x in [*model.named_parameters(), *model.named_buffers()]}
        return torch.func.functional_call(model, weights, ids).logits


def decoded(sim, ids, prompt=4):
    logits, held = sim.step(ids[:, :prompt], logits_to_keep=prompt)
    for position in range(prompt, ids.shape[1]):
        more, held = sim.step(ids[:, position : position + 1], held)
        logits = torch.cat([logits, more], 1)
    return logits, held


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("preset", ["int8-llm", "int8", "int8-only"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "sliding"])
def test_decoding_with_the_cache_gives_the_logits_of_one_pass(family, preset):
    sim, ids = compiled(family, preset), IDS[:2, :10]
    whole = sim(ids).logits
    assert error_of(whole, float_logits(family, ids)) < 0.08
    assert torch.equal(decoded(sim, ids)[0], whole)
    assert torch.equal(sim(ids[1:]).logits, whole[1:])
    assert (sim.report().float_ops == []) == (preset == "int8-only")


def test_layers_keep_their_names_and_shared_keys_are_not_repeated():
    sim = compiled("llama")
    sim.step(IDS[:1, :7])
    shapes = {x.name.removeprefix("model.layers.0."): tuple(x.shape.values()) for x in sim.report().layers}
    assert len(shapes) == 10
    assert shapes["self_attn.k_proj"] == (1, 7, 32, 16)
    assert shapes["self_attn.scores"] == (2, 14, 8, 7)
    assert shapes["self_attn.context"] == (2, 14, 7, 8)
    assert shapes["lm_head"] == (1, 1, 32, len(WORDS))
    assert model_of("llama").dtype == torch.bfloat16
    assert model_of("llama").config._attn_implementation == "sdpa"


def test_scales_across_tokens_are_chosen_anew_from_a_float_cache():
    sim, ids = compiled("llama", "int8", {"inputs.dynamic": True, "inputs.granularity": "token"}), IDS[:1, :8]
    logits, held = decoded(sim, ids)
    # With one layer, the last position sees the same values either way.
    assert torch.equal(logits[:, -1], sim(ids).logits[:, -1])
    assert held.bits == 8 * 2 * (8 * 8 + 32 + 8 + 8 * 32)


@pytest.mark.parametrize(
    ("fmt", "granularity", "bits_a_head"),
    [("int4", "token", 32 + 32), ("int4", 4, 32 + 64), ("fp8_e4m3", "token", 64 + 32), ("mxfp4", "token", 32 + 8)],
)
def test_keys_and_values_pass_through_the_cache_format(fmt, granularity, bits_a_head):
    sim, ids = compiled("gpt2", "int8", {"cache.format": fmt, "cache.granularity": granularity}), IDS[:1, :8]
    trace = sim.trace(ids)
    for product, axis in (("scores", -2), ("context", -1)):
        name = f"transformer.h.0.attn.{product}.cache"
        [before] = trace[f"{name}.quantize"].operands
        expected = hwsim.quantize(before, fmt, axis, granularity=None if fmt == "mxfp4" else granularity)
        np.testing.assert_allclose(trace[f"{name}.dequantize"].outputs, expected.dequantize(), rtol=1e-6)
        taken = trace[f"transformer.h.0.attn.{product}"].weights
        assert np.abs(taken.dequantize() - expected.dequantize()).mean() < taken.scale.item()

    sim = compiled("llama", "int8", {"cache.format": fmt, "cache.granularity": granularity})
    logits, held = decoded(sim, ids)
    assert torch.equal(logits, sim(ids).logits)
    assert held.bits == 8 * 4 * bits_a_head
    assert f"{4 * bits_a_head} bits a token" in sim.report().notes[-1]


def test_a_static_integer_cache_needs_no_float_step():
    sim = compiled("llama", "int8-only", {"cache.format": "int4", "cache.granularity": "tensor"})
    keys = sim.trace(IDS[:1])["model.layers.0.self_attn.scores"].weights
    assert 4 < len(np.unique(keys.stored)) <= 16
    assert sim.report().float_ops == []
    with pytest.raises(SpecError, match="changing the cache"):
        sim.on({"cache.format": "int8"})
    with pytest.raises(ModelError, match="without floats"):
        compiled("llama", "int8-only", {"cache.format": "int4"})


@pytest.mark.parametrize("preset", ["mxfp8", "h100-fp8"])
def test_float_datapaths_decode(preset):
    sim, ids = compiled("gpt2", preset), IDS[:2, :7]
    assert torch.equal(decoded(sim, ids)[0][:, -1], sim(ids).logits[:, -1])
    assert error_of(sim(ids).logits, float_logits("gpt2", ids)) < 0.2


def test_generation_is_greedy_and_the_same_in_every_way(tmp_path):
    sim, prompt = compiled("llama"), IDS[:2, :3]
    tokens = sim.generate(prompt, 5, **NO_END)
    assert torch.equal(tokens[:, :3], prompt)
    assert torch.equal(tokens[:, 3:], sim(tokens).logits[:, 2:-1].argmax(-1))
    assert torch.equal(sim.generate(prompt, 5, use_cache=False, **NO_END), tokens)
    sim.save(tmp_path / "lm.hwsim")
    for other in (hwsim.load(tmp_path / "lm.hwsim"), sim.using("portable"), sim.on({"accumulator.bits": 24})):
        assert torch.equal(other.generate(prompt, 5, **NO_END), tokens)
    assert not torch.equal(sim.on({"accumulator.bits": 10}).generate(prompt, 5, **NO_END), tokens)


def test_generation_stops_at_the_end_of_the_text():
    sim, prompt = compiled("llama"), IDS[:2, :3]
    free = sim.generate(prompt, 6, **NO_END)
    end = int(free[0, 3])
    assert end not in free[1, 3:]
    assert sim.generate(prompt, 6, eos_token_id=end).tolist() == [[*free[0, :3], *[end] * 6], free[1].tolist()]
    sim.program.metadata["eos"] = [*sim.program.metadata["eos"], end]
    assert sim.generate(prompt[0].tolist(), 6).tolist() == [free[0, :4].tolist()]


def test_sampling_follows_the_seed_and_not_the_batch():
    sim, prompt, options = compiled("llama"), IDS[:2, :3], {"temperature": 1.5, **NO_END}
    tokens = sim.generate(prompt, 6, seed=1, **options)
    assert torch.equal(sim.generate(prompt[1:], 6, seed=1, first_sample=1, use_cache=False, **options), tokens[1:])
    assert not torch.equal(sim.generate(prompt, 6, seed=2, **options), tokens)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
    ],
)
def test_tokens_are_drawn_in_their_shares(options, weights):
    sampler, logits, backend = Sampler(**options), np.log(np.float32([1, 4, 2, 3])), backend_named("vector")
    counts = np.bincount([sampler.choose(backend, logits, 0, position) for position in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.03)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


def test_a_model_compiled_without_a_cache_generates_without_one():
    sim, prompt = compiled("no cache", "int8"), IDS[:1, :3]
    assert len(sim.program.inputs) == 1
    tokens = sim.generate(prompt, 3, **NO_END)
    assert torch.equal(tokens[:, 3:], sim(tokens).logits[:, 2:-1].argmax(-1))
    with pytest.raises(ModelError, match="no KV cache"):
        sim.generate(prompt, 3, use_cache=True)
    with pytest.raises(SpecError, match=r"cache\.format does nothing"):
        compiled("no cache", "int8", {"cache.format": "int4"})


def test_what_does_not_fit_is_refused():
    sim = compiled("gpt2")
    with pytest.raises(OperandError, match="20 tokens and 5 more do not fit the model's context of 24"):
        sim.generate(IDS[:1, :20], 5)
    with pytest.raises(OperandError, match="24 tokens and 1 more"):
        sim.step(IDS[:1, :1], sim.step(IDS[:1])[1])
    with pytest.raises(OperandError, match="at most 24"):
        sim(IDS.reshape(2, -1))
    with pytest.raises(DataError, match="empty"):
        sim.generate([], 5)
    with pytest.raises(OperandError, match="temperature 0"):
        sim.generate([3], 5, top_k=3)
    with pytest.raises(OperandError, match="one row without padding"):
        sim.trace(IDS[:1, :3], attention_mask=torch.tensor([[0, 1, 1]]))
    assert torch.equal(sim(IDS[:1, :3], attention_mask=torch.tensor([[1, 1, 0]])).logits, sim(IDS[:1, :3]).logits)
    for nothing in ([], [IDS[:, :0]], [{"input_ids": IDS, "attention_mask": 0 * IDS}]):
        with pytest.raises(DataError, match="calibration data is empty"):
            hwsim.compile(model_of("gpt2"), "int8", nothing)
    with pytest.raises(SpecError, match="did you mean 'token'"):
        hwsim.accelerator("int8", {"cache.granularity": "tokens"})


def test_a_model_with_attention_of_another_kind_generates_without_a_cache():
    torch.manual_seed(0)
    model = transformers.BloomForCausalLM(
        transformers.BloomConfig(**SHARED, hidden_size=16, n_layer=1, n_head=2)
    ).eval()
    sim = hwsim.compile(model, "int8", [IDS])
    tokens = sim.generate(IDS[:1, :3], 3, **NO_END)
    assert torch.equal(tokens[:, 3:], sim(tokens).logits[:, 2:-1].argmax(-1))
    assert error_of(sim(tokens).logits, model(tokens).logits.detach()) < 0.08
    assert any("no cache can be made" in note for note in sim.report().notes)


@pytest.mark.parametrize("family", ["gpt2", "sliding"])
def test_left_padding_does_not_change_a_row(family):
    sim, mask = compiled(family), torch.tensor([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]])
    tokens = sim.generate(IDS[:2, :5], 4, attention_mask=mask, **NO_END)
    assert torch.equal(tokens[:1, 3:], sim.generate(IDS[:1, 3:5], 4, **NO_END))
    assert torch.equal(tokens[1:], sim.generate(IDS[1:2, :5], 4, **NO_END))
    _, held = sim.step(IDS[:2, :5], attention_mask=mask)
    assert torch.equal(sim.step(tokens[:, 5:6], held)[0][0, 0], sim(tokens[:1, 3:6]).logits[0, -1])


def test_methods_keep_the_cache():
    chip, ids = hwsim.accelerator("int8-llm", {"weights.format": "int4"}), IDS[:2, :8]
    sim = compressed(capture_of("llama").copy(), chip, ["smoothquant", "gptq"])
    assert torch.equal(decoded(sim, ids)[0], sim(ids).logits)
    plain, expected = simulation(capture_of("llama"), chip), float_logits("llama", IDS)
    assert error_of(sim(IDS).logits, expected) < error_of(plain(IDS).logits, expected)


def test_perplexity_is_that_of_torch():
    sim, model = compiled("gpt2"), model_of("gpt2")
    windows = windows_of(TEXT, Tokenizer.from_transformers(word_tokenizer(), CONTEXT), 17)
    ids = torch.cat([torch.ones(6, 1, dtype=torch.long), IDS.reshape(6, 16)], 1)
    assert [x["input_ids"][0].tolist() for x, _ in windows.batches(1)] == ids.tolist()
    scores = perplexity(sim, windows, model)
    exact, found = (x[:, :-1].flatten(0, 1).log_softmax(-1) for x in (float_logits("gpt2", ids), sim(ids).logits))
    assert scores.tokens == 96
    assert scores.float_model.perplexity == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), rel=1e-5)
    loss = torch.nn.functional.nll_loss(found, IDS.flatten()).item()
    assert scores.simulated.perplexity == pytest.approx(math.exp(loss), rel=1e-5)
    divergence = torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
    assert scores.kl_divergence == pytest.approx(divergence.item(), rel=1e-2)
    assert scores.agreement == int((exact.argmax(-1) == found.argmax(-1)).sum()) / 96


def test_the_command(tmp_path, monkeypatch, hwsim_cli):
    monkeypatch.chdir(tmp_path)
    model_of("gpt2").save_pretrained("lm")
    word_tokenizer().save_pretrained("lm")
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "empty.txt").write_text("\n")
    data = "--data text.txt --context 9 --limit 3"
    first = hwsim_cli(
        f"run lm --hw int8-llm {data} --calibration text.txt --method smoothquant --prompt w3 --save lm.hwsim --json"
    )
    document = json.loads(first.out)
    assert (document["samples"], document["tokens"]) == (3, 24)
    assert document["simulated"]["perplexity"] == pytest.approx(document["float"]["perplexity"], rel=0.05)
    assert 0 < document["kl_divergence"] < 0.01
    made, sim = document["generation"], hwsim.load("lm.hwsim")
    assert document["cache_bits"] == sim.step([1])[1].bits
    assert made["ids"] == sim.generate([1, WORDS.index("w3")], CONTEXT - 2)[0, 2:].tolist()
    assert made["text"].split() == [WORDS[i] for i in made["ids"] if i > 1]

    table = hwsim_cli(f"run lm.hwsim {data}").out
    assert document["output_sha256"] in table
    assert f"{document['simulated']['perplexity']:.3f}" in table
    with pytest.raises(SystemExit, match="0"):
        main(["run", "lm.hwsim", "--prompt", "w3 w4", "--max-new-tokens", "2"])
    for line, message in (
        ("lm --data text.txt --context 25", "does not fit the model's context of 24"),
        ("lm --data text.txt --calibration empty.txt", "empty.txt is empty"),
        ("lm --data text.txt --method gptx", "did you mean 'gptq'"),
        ("lm", "needs --data"),
        ("lm.hwsim --prompt w3 --max-new-tokens 23", "do not fit"),
        ("lm.hwsim --data text.txt --method gptq", "needs the float model"),
        ("digits-vit --prompt w3", "is for a causal language model or a text-to-text one"),
    ):
        refusal = hwsim_cli(f"run {line}")
        assert refusal.status == 2
        assert message in refusal.err.splitlines()[-1]
