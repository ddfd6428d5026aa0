"""The adapter for lm-evaluation-harness, against the harness's own adapter for transformers."""

import json
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import hwsim
from hwsim.errors import DataError, ModelError
from hwsim.models.tokenizer import Tokenizer

lm_eval = pytest.importorskip("lm_eval", reason="needs the lm-eval extra")
HFLM = pytest.importorskip("lm_eval.models.huggingface").HFLM
HarnessModel = pytest.importorskip("hwsim.models.harness").HarnessModel

CONTEXT, WORDS = 24, ["</s>", "<s>", "?", *(f"w{i}" for i in range(21))]
IDS = torch.randint(3, len(WORDS), (4, CONTEXT), generator=torch.Generator().manual_seed(0))
PROMPTS = [" ".join(WORDS[i] for i in row[:5]) for row in IDS]
LONG = " ".join(WORDS[i] for i in IDS.flatten()[:55])
TOKENIZERS = {
    "adds its BOS": {"template": "<s> $A", "bos_token": "<s>"},
    "has a BOS": {"bos_token": "<s>"},
    "has only an EOS": {},
    "adds both": {"template": "<s> $A </s>", "bos_token": "<s>"},
}


def tokenizer_of(template=None, **special):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if template:
        words.post_processor = tokenizers.processors.TemplateProcessing(template, "$A $B", [("<s>", 1), ("</s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **{"eos_token": "</s>"} | special)


@cache
def models():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": CONTEXT, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=1, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    wide = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48, "cache.static_values": False}
    return model, hwsim.compile(model, hwsim.accelerator("int8-llm", wide), calibration=[IDS])


def adapters(**settings):
    """Ours gets its tokenizer as a saved program holds it."""
    model, sim = models()
    stored = json.dumps(Tokenizer.from_transformers(tokenizer_of(**settings)).to_dict())
    ours = HarnessModel(sim, Tokenizer.from_dict(json.loads(stored)))
    return ours, HFLM(model, tokenizer=tokenizer_of(**settings))


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_likelihoods_are_those_of_hflm(kind):
    ours, theirs = adapters(**TOKENIZERS[kind])
    pairs = [(prompt, answer) for prompt in ("", "w1 w2", "w1 ", "<s> w1", LONG) for answer in (" w3", " w4", " w5 w6")]
    pairs = requests(*pairs, ("", "<s> w3"))
    (found, is_greedy), (expected, greedy) = (zip(*x.loglikelihood(pairs), strict=True) for x in (ours, theirs))
    assert (found, is_greedy) == (pytest.approx(expected, abs=0.02), greedy)
    texts = requests((PROMPTS[0],), ("<s> w1 w2",), (LONG,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=0.05)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_generations_are_those_of_hflm(kind):
    ours, theirs = adapters(**TOKENIZERS[kind])
    options = [
        {"max_gen_toks": 5},
        {"max_gen_toks": 5, "until": [word[1:] for word in WORDS[5:12]], "num_beams": 1},
        {"max_gen_toks": 5, "do_sample": False, "temperature": 0.7, "top_p": 0.5},
        {"max_gen_toks": 5, "max_length": 22, "temperature": 2.0, "top_k": 1},
    ]
    asked = requests(*((prompt, x) for prompt in (PROMPTS[0], "<s> w1", LONG) for x in options))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


@pytest.mark.parametrize("role", ["eos_token", "mask_token"])
def test_a_special_token_stops_a_generation_though_the_model_does_not_end_with_it(role):
    [whole] = adapters()[0].generate_until(requests((PROMPTS[1], {"max_gen_toks": 8})))
    first, stop, *later = dict.fromkeys(whole.split())
    assert later
    ours, theirs = adapters(**{role: tokenizers.AddedToken(stop, single_word=True, special=True)})
    asked = requests((PROMPTS[1], {"max_gen_toks": 8, "until": [stop] * (role != "eos_token")}))
    [answer] = ours.generate_until(asked)
    assert ([answer], set(answer.split())) == (theirs.generate_until(asked), {first})


def test_the_generation_config_counts_as_in_transformers(monkeypatch):
    ours, _ = adapters()
    settings = ours.sim.program.metadata["generation"]
    monkeypatch.setitem(settings, "top_p", 0.5)
    monkeypatch.setitem(settings, "repetition_penalty", 1.1)
    with pytest.raises(DataError, match=r"the model sets repetition_penalty.*gen_kwargs={'repetition_penalty': 1}"):
        ours.generate_until(requests(("w1", {"max_gen_toks": 1})))
    with mock.patch.object(ours.sim, "generate", wraps=ours.sim.generate) as generate:
        ours.generate_until(requests(("w1", {"max_gen_toks": 1, "repetition_penalty": 1, "temperature": 2.0})))
    assert generate.call_args.kwargs.items() >= {"temperature": 2, "top_k": 50, "top_p": 0.5}.items()


def test_a_start_token_is_never_guessed():
    ours = HarnessModel(models()[1], Tokenizer(tokenizer_of().backend_tokenizer.to_str()))
    assert len(ours.loglikelihood(requests(("w1", " w2")))) == 1
    with pytest.raises(ModelError, match="names no BOS or EOS"):
        ours.loglikelihood_rolling(requests(("w1",)))


@pytest.mark.parametrize("kind", ["multiple_choice", "generate_until"])
def test_the_harness_grades_a_task(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    from lm_eval.tasks import TaskManager

    ours, theirs = adapters(**TOKENIZERS["adds its BOS"])
    if kind == "multiple_choice":
        choices, metric, task = ["w1", "w2", "w3 w4"], "acc", {"doc_to_choice": "choices"}
        scores = [theirs.loglikelihood(requests(*((prompt, f" {x}") for x in choices))) for prompt in PROMPTS]
        answers = [row.index(max(row) if number else min(row)) for number, row in enumerate(scores)]
    else:
        choices, metric, task = [], "exact_match", {"generation_kwargs": {"until": ["w7"], "max_gen_toks": 4}}
        answers = ["no", *theirs.generate_until(requests(*((x, task["generation_kwargs"]) for x in PROMPTS[1:])))]
    rows = [{"question": x, "choices": choices, "answer": answer} for x, answer in zip(PROMPTS, answers, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task |= {"task": "own", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "output_type": kind}
    task |= {"doc_to_text": "question", "doc_to_target": "answer", "metric_list": [{"metric": metric}]}
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(ours, tasks=[task], task_manager=manager, bootstrap_iters=0)["results"]
    assert results["own"][f"{metric},none"] == 0.75
