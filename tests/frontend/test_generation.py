"""Generation with encoder-decoders and state-space models, padding, generation configs, chats and a request's work."""

import json
from functools import cache

import pytest
import tokenizers
import torch
import transformers

import hwsim
from hwsim.errors import DataError, ModelError, OperandError
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.models.tokenizer import Tokenizer

VOCABULARY, WIDTH, HIDDEN, FRAMES, BINS = 40, 16, 24, 10, 4
RANDOM = torch.Generator().manual_seed(0)
IDS = torch.randint(3, 30, (4, 7), generator=RANDOM)
FEATURES = torch.randn(4, BINS, 2 * FRAMES, generator=RANDOM)
WORDS = ["<pad>", "</s>", "?", *(f"w{i}" for i in range(3, VOCABULARY))]
WIDE = {"inputs.format": "int16", "weights.format": "int16", "outputs.format": "int16", "accumulator.bits": 48}
SHARED = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES = ["t5", "whisper", "mamba"]


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": HIDDEN}
    config = transformers.WhisperConfig(
        **SHARED | {"bos_token_id": 1, "decoder_start_token_id": 33, "begin_suppress_tokens": [1]},
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **{"d_model": WIDTH, "num_mel_bins": BINS, "max_source_positions": FRAMES, "max_target_positions": 24},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **{"pad_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 33, "no_timestamps_token_id": 39},
        **{"is_multilingual": True, "lang_to_id": {"<|en|>": 34, "<|de|>": 35, "<|fr|>": 36}},
        **{"task_to_id": {"transcribe": 37, "translate": 38}, "forced_decoder_ids": [[1, None], [2, 37]]},
        **{"suppress_tokens": list(range(33, 40)), "begin_suppress_tokens": [1]},
    )
    return model


@cache
def model_of(family):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": WIDTH, "d_kv": WIDTH // 2, "d_ff": HIDDEN, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**SHARED, **sizes, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    elif family == "mamba":
        config = transformers.MambaConfig(**SHARED, hidden_size=WIDTH, state_size=4, num_hidden_layers=2)
        model = transformers.MambaForCausalLM(config)
    else:
        model = whisper()
    # As transformers starts them, these models repeat one token, whatever came before.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Embedding):
            torch.nn.init.normal_(layer.weight, std=0.3 if isinstance(layer, torch.nn.Embedding) else 0.4)
    return model.eval().requires_grad_(False)


def inputs_of(family):
    return FEATURES if family == "whisper" else IDS


def float_tokens(family, inputs, count=8, **options):
    return model_of(family).generate(inputs, max_new_tokens=count, **options)


@cache
def capture_of(family):
    """Other tokens than the model's own calibrate too, since some tests steer it to them."""
    others = torch.arange(VOCABULARY).reshape(4, -1)
    if family == "mamba":
        batches = [float_tokens(family, IDS), others]
    else:
        source = {model_of(family).main_input_name: inputs_of(family)}
        batches = [source, source | {"decoder_input_ids": others}, source | {"labels": others.flip(0)}]
    capture = Capture(model_of(family), batches)
    capture.keep_batches()
    return capture


@cache
def compiled(family, bits=16):
    return simulation(capture_of(family), hwsim.accelerator("int8", WIDE if bits == 16 else None))


def whole_call(family):
    """Inputs under which one pass gives the logits of a whole generated text."""
    tokens = float_tokens(family, inputs_of(family))
    if family == "mamba":
        return {"input_ids": tokens}
    return {
        model_of(family).main_input_name: inputs_of(family),
        "decoder_input_ids": compiled(family).decoder_ids(tokens),
    }


def padded(side):
    """Three rows of different lengths: alone, and as one batch with its mask."""
    rows = [IDS[0, :3], IDS[1], IDS[2, :1]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return [row[None] for row in rows], ids, (ids != 0).long()


@pytest.mark.parametrize("family", FAMILIES)
def test_at_16_bits_a_model_follows_float_and_gives_its_greedy_tokens(family):
    sim, call, expected = compiled(family), whole_call(family), float_tokens(family, inputs_of(family))
    logits = model_of(family)(**call).logits
    assert (sim(**call).logits - logits).norm() < 0.01 * logits.norm()
    assert len(expected[:, -7:].unique()) > 3
    assert sim.generate(inputs_of(family), max_new_tokens=8).tolist() == expected.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_with_the_cache_give_the_bits_of_one_pass(family):
    sim, call, inputs = compiled(family, 8), whole_call(family), inputs_of(family)
    held, parts = None if family == "mamba" else sim.start(inputs), []
    for ids in [*call.values()][-1].tensor_split([2, 3, 6], 1):
        logits, held = sim.step(ids, held, logits_to_keep=ids.shape[1])
        parts.append(logits)
    assert torch.equal(torch.cat(parts, 1), sim(**call).logits)
    assert torch.equal(sim.generate(inputs[:2], 5, use_cache=False), sim.generate(inputs[:2], 5))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_program_generates_the_same(family, tmp_path):
    sim, inputs = compiled(family, 8), inputs_of(family)[:2]
    sim.save(tmp_path / "model.hwsim")
    assert torch.equal(hwsim.load(tmp_path / "model.hwsim").generate(inputs.numpy(), 5), sim.generate(inputs, 5))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["t5", "mamba"])
def test_padding_and_other_rows_do_not_change_a_row(family, side):
    sim, (rows, ids, mask) = compiled(family, 8), padded(side)
    tokens = sim.generate({"input_ids": ids, "attention_mask": mask}, 4, eos_token_id=[])
    assert tokens[:, -4:].tolist() == [sim.generate(row, 4, eos_token_id=[])[0, -4:].tolist() for row in rows]
    decoder = {"decoder_input_ids": IDS[:3, :2]} if family == "t5" else {}
    for number, logits in enumerate(sim(ids, attention_mask=mask, **decoder).logits):
        alone = sim(rows[number], **{name: x[number, None] for name, x in decoder.items()}).logits[0]
        assert torch.equal(logits if decoder else logits[mask[number] != 0], alone)


@pytest.mark.parametrize(("family", "side"), [("t5", "left"), ("t5", "right"), ("mamba", "left")])
def test_a_padded_batch_gives_the_tokens_of_float(family, side):
    _, ids, mask = padded(side)
    expected = float_tokens(family, ids, 4, attention_mask=mask)
    assert torch.equal(compiled(family).generate(ids, 4, attention_mask=mask), expected)
    assert torch.equal(compiled(family).generate(ids, 4), float_tokens(family, ids, 4))


def test_a_state_does_not_grow():
    sim = compiled("mamba", 8)
    states, histories = 2 * WIDTH * 4 * 32, 2 * WIDTH * 3 * 16
    assert sim.step(IDS[:1, :1])[1].bits == sim.step(IDS[:1])[1].bits == 2 * (states + histories)


@pytest.mark.parametrize("family", ["t5", "mamba"])
def test_the_generation_config_is_followed(family, monkeypatch):
    sim, ids = compiled(family), IDS[:2]
    plain = float_tokens(family, ids)
    common = int(plain[0, -8])
    for settings in (
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 0.1, "suppress_tokens": [common]},
        {"forced_bos_token_id": 5, "forced_eos_token_id": 6, "begin_suppress_tokens": [common]},
        {"bad_words_ids": [plain[0, -7:-5].tolist()]},
        {"sequence_bias": [[[1], 100.0]], "min_new_tokens": 3},
    ):
        monkeypatch.undo()
        expected = float_tokens(family, ids, **settings)
        assert not torch.equal(expected, plain)
        assert torch.equal(sim.generate(ids, 8, **settings), expected)
        monkeypatch.setitem(sim.program.metadata, "generation", sim.program.metadata["generation"] | settings)
        assert torch.equal(sim.generate(ids[:1], 8), expected[:1])
    assert torch.equal(sim.generate(ids, 8, sequence_bias=None, min_new_tokens=0, do_sample=False), plain)

    monkeypatch.undo()
    monkeypatch.setitem(sim.program.metadata, "generation", sim.program.metadata["generation"] | {"num_beams": 4})
    with pytest.raises(OperandError, match=r"num_beams=4, which the model's generation config sets; pass num_beams=1"):
        sim.generate(ids, 8)
    assert torch.equal(sim.generate(ids, 8, num_beams=1), plain)


def test_a_request_counts_the_encoder_once():
    sim, read, new = compiled("t5", 8).using("vector"), IDS.shape[1], 5
    sim.generate(IDS[:2], new, eos_token_id=[])
    projection, feed_forward = WIDTH * WIDTH, 2 * WIDTH * HIDDEN
    encoder = read * (4 * projection + 2 * read * WIDTH + feed_forward)
    crossed = read * 2 * projection

    def step(tokens):
        return 6 * projection + 2 * (tokens + read) * WIDTH + feed_forward + WIDTH * VOCABULARY

    request = sim.report().request
    assert (request.count, request.prompt_tokens, request.new_tokens) == (2, read, new)
    assert request.prefill.macs == encoder + crossed + step(1)
    assert request.decode.macs == sum(map(step, range(2, new + 1)))
    assert sim.report().to_dict()["request"]["total"]["macs"] == request.prefill.macs + request.decode.macs


def test_a_requests_cycles_are_those_of_its_steps():
    sim, cycles, held = compiled("mamba", 8).using("vector"), [], None
    tokens = sim.generate(IDS[:1], 3, eos_token_id=[])
    request = sim.report().request
    for ids in tokens[:, :-1].tensor_split([7, 8], 1):
        sim.reset()
        held = sim.step(ids, held)[1]
        cycles.append(sum(layer.cycles for layer in sim.report().layers))
    assert (request.prefill.cycles, request.decode.cycles) == (cycles[0], sum(cycles[1:]))
    inner, rank = 2 * WIDTH, 1
    layer = WIDTH * 2 * inner + inner * 4 + inner * (rank + 8) + rank * inner + inner * 4 + inner * WIDTH
    assert request.prefill.macs == 7 * 2 * layer + WIDTH * VOCABULARY
    assert request.decode.macs == 2 * (2 * layer + WIDTH * VOCABULARY)


def test_a_decoder_may_be_given_its_start():
    for family, start in (("t5", [[5, 6]]), ("whisper", [[33, 35, 38, 39]])):
        inputs, start = inputs_of(family)[:1], torch.tensor(start)
        expected = float_tokens(family, inputs, 4, decoder_input_ids=start)
        assert torch.equal(compiled(family).generate(inputs, 4, decoder_input_ids=start), expected)


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("t5", {"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]])}, OperandError, "only at the ends"),
        ("t5", {"attention_mask": torch.zeros(1, 7)}, DataError, "hides every token"),
        ("t5", {"attention_mask": torch.ones(1, 3)}, OperandError, r"has shape \(1, 3\)"),
        ("t5", {"num_beam": 1}, OperandError, "did you mean 'num_beams'"),
        ("mamba", {"do_sample": True}, OperandError, "temperature"),
        ("mamba", {"repetition_penalty": -1}, OperandError, "repetition_penalty=-1 is not valid"),
        ("whisper", {"max_new_tokens": 21}, OperandError, "context of 24"),
        ("whisper", {"return_timestamps": True}, OperandError, "does not follow return_timestamps"),
    ],
)
def test_a_request_that_cannot_be_followed_is_refused(family, options, error, message):
    with pytest.raises(error, match=message):
        compiled(family).generate(inputs_of(family)[:1], **options)


def word_tokenizer(template):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", "$A $B", [("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)


TEMPLATE = (
    "{% for m in messages %}{{ 'w30' if m.role == 'user' else 'w31' }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}w31{% endif %}"
)


def test_a_stored_chat_template_gives_the_tokens_of_transformers():
    chat = [{"role": role, "content": "w4 {{ w5 }}"} for role in ("user", "assistant", "user")]
    theirs = word_tokenizer(TEMPLATE)
    ours = Tokenizer.from_dict(json.loads(json.dumps(Tokenizer.from_transformers(theirs).to_dict())))
    assert (
        ours.ids(ours.chat_text(chat)).tolist()
        == theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
    )
    for template, message in ((None, "has no chat template"), ("{{ raise_exception('No.') }}", "template fails: No")):
        with pytest.raises(ModelError, match=message):
            Tokenizer.from_transformers(word_tokenizer(template)).chat_text(chat)


def test_the_command_answers_a_prompt_beside_float(tmp_path, monkeypatch, hwsim_cli):
    monkeypatch.chdir(tmp_path)
    model_of("t5").save_pretrained("t5")
    word_tokenizer(None).save_pretrained("t5")
    flags = "--prompt w5 --max-new-tokens 4"
    made = json.loads(hwsim_cli(f"run t5 {flags} --prefix w4 --save t5.hwsim --json").out)["generation"]
    ids = torch.tensor([[4, 5, 1]])
    assert made["ids"] == hwsim.load("t5.hwsim").generate(ids, 4)[0, 1:].tolist()
    assert made["float"]["ids"] == float_tokens("t5", ids, 4)[0, 1:].tolist()
    assert made["request"]["prompt_tokens"] == 3
    shown = hwsim_cli(f"run t5.hwsim {flags}").out
    assert made["text"] in shown
    assert shown.count("The request, with 3 prompt tokens") == 1
    for line, message in ((f"{flags} --chat", "has no chat template"), ("--chat", "--chat needs --prompt")):
        assert message in hwsim_cli(f"run t5.hwsim {line}").err


def test_the_command_chats(tmp_path, monkeypatch, hwsim_cli):
    sim, tokenizer = compiled("mamba"), Tokenizer.from_transformers(word_tokenizer(TEMPLATE))
    monkeypatch.setitem(sim.program.metadata, "tokenizer", tokenizer.to_dict())
    monkeypatch.chdir(tmp_path)
    sim.save("chat.hwsim")
    made = json.loads(hwsim_cli("run chat.hwsim --prompt w5 --chat --max-new-tokens 4 --json").out)["generation"]
    assert made["ids"] == sim.generate([30, 5, 1, 31], 4)[0, 4:].tolist()
