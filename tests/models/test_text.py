"""Text classification: reading text, tokenizing it, and running a tiny BERT on samples of many lengths."""

import hashlib
import json
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hwsim.cli.options import Request
from hwsim.cli.preparation import prepare
from hwsim.errors import DataError, HwsimWarning
from hwsim.models import corpus
from hwsim.models.chips import evaluate_chips
from hwsim.models.data import open_dataset
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model
from hwsim.models.text_files import read_rows
from hwsim.models.tokenizer import Tokenizer

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

WORDS = ["good", "bad", "film", "plot", "a", "the", "is", "not", "very", "dull", ",", '"']
CLASSES = ("NEGATIVE", "POSITIVE")
CONTEXT = 16
LENGTHS = (3, 5, 3, 3, 8, 5, 1, 3, 8, 5)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
        id2label=dict(enumerate(CLASSES)),
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    source = transformers.BertTokenizer(vocab=vocabulary)
    model.save_pretrained(root / "bert")
    source.save_pretrained(root / "bert")

    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[:10], length)) for length in LENGTHS]
    with torch.no_grad():
        logits = torch.cat([model(**source(text, return_tensors="pt")).logits for text in texts])
    # The float model gets exactly the first three wrong.
    labels = [int(best) ^ (i < 3) for i, best in enumerate(logits.argmax(1))]
    data = root / "dev.tsv"
    data.write_text("sentence\tlabel\n" + "".join(f"{x}\t{y}\n" for x, y in zip(texts, labels, strict=True)))
    sim, _, samples = prepare(Request(str(root / "bert"), data=str(data), calibration=str(data)))
    sim.save(root / "bert.hwsim")
    tokenizer = Tokenizer.from_dict(sim.program.metadata["tokenizer"])
    return SimpleNamespace(**locals())


def test_a_folder_and_its_saved_program_give_the_same_bits(bert, hwsim_cli):
    found = evaluate(bert.sim, bert.samples, bert.model)
    assert (found.samples, found.float_model.top1) == (10, 0.7)
    assert found.agreement >= 0.9
    assert all(layer.sqnr_db > 15 for layer in found.report.layers)
    saved = hwsim_cli(f"run {bert.root}/bert.hwsim --data {bert.data} --batch-size 2 --json")
    assert (saved.status, json.loads(saved.out)["output_sha256"]) == (0, found.output_sha256)
    few = hwsim_cli(f"run {bert.root}/bert.hwsim --data {bert.data} --limit 4 --json")
    assert json.loads(few.out)["samples"] == 4


def as_if_alone(bert, sim):
    """Whatever the batch size, results and counts must be those of each sample run alone under its own number."""
    sim.reset()
    alone = [sim(**bert.source(x, return_tensors="pt"), first_sample=i).logits for i, x in enumerate(bert.texts)]
    expected = hashlib.sha256(torch.cat(alone).numpy().tobytes()).hexdigest(), sim.report().overflows
    for batch_size in (2, 16):
        found = evaluate(sim, bert.samples, None, batch_size)
        assert (found.output_sha256, found.report.overflows) == expected
    return expected


def test_the_batch_size_changes_no_bit_and_no_count(bert):
    assert as_if_alone(bert, bert.sim.on({"accumulator.bits": 14}))[1] > 0
    assert as_if_alone(bert, bert.sim.on({"requantize.rounding": "stochastic"})) != as_if_alone(bert, bert.sim)


def test_analog_noise_follows_each_samples_own_number(bert):
    quiet = bert.sim.on({"array.compute": "analog", "macro.mapping": "differential", "adc.bits": 8})
    noisy = quiet.on({"reads.adc_noise": 2})
    assert as_if_alone(bert, noisy) != as_if_alone(bert, quiet)
    assert len(evaluate_chips(noisy, bert.samples, 2).scores) == 2


def test_batches_hold_one_length_and_no_padding(bert):
    groups = list(bert.samples.groups(3))
    assert [list(group.numbers) for group in groups] == [[0, 2, 3], [1, 5, 9], [4, 8], [6], [7]]
    assert all(group.inputs["attention_mask"].all() for group in groups)
    assert [len(labels) for _, labels in bert.samples.take(5).batches(3)] == [1, 1, 2, 1]


def test_the_program_takes_padded_batches(bert):
    padded = bert.source(bert.texts, padding=True, return_tensors="pt")
    logits = bert.sim(**padded).logits
    assert (logits - bert.logits).abs().max() < 0.1 * bert.logits.abs().max()
    unmasked = bert.sim(**{**padded, "attention_mask": torch.ones_like(padded["input_ids"])}).logits
    assert (unmasked - bert.logits).abs().max() > 3 * (logits - bert.logits).abs().max()


def test_export_trace_and_compare(bert, hwsim_cli, tmp_path):
    layer = next(node.name for node in bert.sim.program.layers if node.name.endswith("query"))
    model, rest = f"{bert.root}/bert.hwsim", f"--data {bert.data} --layer {layer}"
    assert hwsim_cli(f"export {model} {rest} --samples 0,2 --out {tmp_path}/v").status == 0
    assert hwsim_cli(f"trace {model} {rest} --sample 4 --output 9,0").status == 0
    [dump] = tmp_path.glob("v/*/outputs.hex")
    lines = dump.read_text().split("\n")
    lines[-2] = lines[-2][:-1] + "01"[lines[-2][-1] == "0"]
    (copy := tmp_path / "d" / dump.parent.name / dump.name).parent.mkdir(parents=True)
    copy.write_text("\n".join(lines))
    compared = hwsim_cli(f"compare {tmp_path}/v {tmp_path}/d --model {model} {rest} --json --no-explain")
    assert [(one["layer"], one["samples"]) for one in json.loads(compared.out)["feedback"]] == [(layer, 2)]
    mixed = hwsim_cli(f"export {model} {rest} --samples 0,1 --out {tmp_path}/w")
    assert mixed.status == 2
    assert "samples 0 and 1 differ in length" in mixed.err


@pytest.mark.parametrize("lengths", [(3,), (14,), (15,), (2, 3), (40, 2), (2, 40), (40, 30), (30, 40), (30, 30)])
def test_tokens_are_those_of_transformers(bert, lengths):
    texts = [" ".join(np.resize(WORDS, n)) for n in lengths]
    tokens, was_cut = bert.tokenizer.encode(*texts)
    assert {k: x.tolist() for k, x in tokens.items()} == dict(bert.source(*texts, truncation=True, max_length=CONTEXT))
    assert was_cut == (sum(lengths) + len(lengths) + 1 > CONTEXT)


def test_a_model_gets_only_the_tensors_that_it_names(bert):
    fitted = bert.tokenizer.for_model(lambda input_ids, attention_mask=None, **others: None)
    assert "token_type_ids" in bert.tokenizer.input_names
    assert list(fitted.padded(["good", "a bad film"])) == ["input_ids", "attention_mask"]


def test_one_warning_counts_truncated_samples(bert, tmp_path):
    (path := tmp_path / "long.txt").write_text("good\n\n" + ("bad " * 30 + "\n") * 3)
    with pytest.warns(HwsimWarning, match="truncated 2 of 3 samples to the model's 16 tokens.* line 3") as caught:
        data = open_dataset(path, None, tokenizer=bert.tokenizer, limit=3)
    assert (len(caught), data.sample_shape, data.labelled) == (1, (CONTEXT,), False)


def test_a_folder_without_its_tokenizer_is_not_given_an_empty_one(bert, tmp_path):
    bert.model.save_pretrained(tmp_path)
    with pytest.warns(HwsimWarning, match="tokenizer is missing"):
        assert load_model(str(tmp_path)).tokenizer is None


FIRST, SECOND = '"Good" film, très', 'a "dull plot'
QUOTED = '"""Good"" film, très"', '"a ""dull plot"'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("glue.tsv", f"sentence\tlabel\n{FIRST} \t1\n{SECOND}\t0\n", "utf-8"),
        ("bare.tsv", f"{FIRST}\t1\n{SECOND}\t0", "utf-8-sig"),
        ("first.tsv", f"positive\t{FIRST}\nNegative\t{SECOND}\n", "cp1252"),
        ("cola.tsv", f"gj04\t1\t\t{FIRST}\ngj04\t0\t*\t{SECOND}\n", "utf-8"),
        ("excel.txt", f"Label\tText\r\n1\t{QUOTED[0]}\r\n\t\r\n0\t{QUOTED[1]}\r\n", "utf-16"),
        ("plain.csv", f"idx,sentence,label\n0,{QUOTED[0]},1.0\n\n1,{QUOTED[1]},0\n", "utf-8"),
        ("title.CSV", f"Reviews;\n\nSENTENCE;LABEL\n{QUOTED[0]};1\n{QUOTED[1]};0\n", "utf-8"),
        (
            "a.jsonl",
            f'{{"text": {json.dumps(FIRST)}, "label": true}}\n\n{{"label": 0, "Text": {json.dumps(SECOND)}}}',
            "utf-8",
        ),
    ],
)
def test_files_read_alike_however_they_were_saved(bert, tmp_path, name, text, encoding):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    with warnings.catch_warnings(action="error"):
        assert [row.texts for row in read_rows(path, CLASSES)] == [(FIRST,), (SECOND,)]
        assert open_dataset(path, None, CLASSES, tokenizer=bert.tokenizer).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\tgood\tbad\n",
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t7\t8\tgood\tbad\t1\n",
        "index\tquestion\tsentence\tlabel\n0\tgood\tbad\t1\n",
        "index\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\n0\t(x)\tgood\tbad\t0\t1\n",
        "good\tbad\t1\n",
    ],
)
def test_pairs(tmp_path, text):
    (path := tmp_path / "pairs.tsv").write_text(text)
    assert [(row.texts, row.label) for row in read_rows(path)] == [(("good", "bad"), "1")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.tsv", "sentence\tlabel\n", "no samples"),
        ("a.tsv", "sentence\tlabel\ngood\t1\nbad\n", "line 3: the label is missing"),
        ("a.tsv", "sentence\tlabel\ngood\t1\nbad\t0\nTotal\t1\n", "line 4: this row sums up"),
        ("a.tsv", "sentence\tlabel\n\t1\n", "line 2: the text is missing"),
        ("a.tsv", "sentence\tlabel\ngood\t2\n", "line 2: the class index 2 is outside"),
        ("a.tsv", "text\tText\tlabel\na\tb\t1\n", "line 1: two columns"),
        ("a.tsv", "good\tbad\nfilm\tplot\n", "line 1: cannot tell which columns"),
        ("a.csv", "text,label\ngood, bad,1\n", "line 2: 3 cells in a table of 2"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 2: a quotation mark"),
        ("a.csv", "path,label\ncat.jpg,1\n", "lists images, but the model takes text"),
        ("a.jsonl", '{"text": "good"}\n{"text": \n', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": 5}\n', "line 1: the text is not a string"),
        ("a.png", "", "the model takes text"),
    ],
)
def test_bad_files_are_named_with_their_line(bert, tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=message):
        open_dataset(path, None, CLASSES, tokenizer=bert.tokenizer)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('text\tlabel\n"good"\t1\nbad\t0\n', "line 2: the quotation marks"),
        ("good\tpostive\nbad\tnegative\ndull\tnegative\n", "line 1: 'postive' is no class"),
        ("Satz\tKlasse\ngood\t1\nbad\t0\n", "line 1: 'Klasse' is no class"),
        ("text\tverdict\ngood\t1\n", "'verdict' may hold the labels"),
        ("text\tverdict\ngood\tup\nbad\tdown\ndull\tdown\n", "'verdict' may hold the labels"),
    ],
)
def test_what_would_be_a_guess_is_refused(tmp_path, text, message):
    (path := tmp_path / "a.tsv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_rows(path, CLASSES)


@pytest.mark.parametrize(
    ("text", "with_labels", "label"),
    [
        ("Satz\tLabel\ngood\t1\nbad\t0\n", True, "1"),
        ("idx\ttext\tsource\n0\tgood\tweb\n1\tbad\tbook\n", True, None),
        ("text\tverdict\ngood\t1\nbad\t0\n", False, None),
    ],
)
def test_unusual_headings_that_leave_no_doubt(tmp_path, text, with_labels, label):
    (path := tmp_path / "a.tsv").write_text(text)
    with warnings.catch_warnings(action="error"):
        rows = read_rows(path, CLASSES, with_labels)
    assert ([row.texts for row in rows], rows[0].label) == ([("good",), ("bad",)], label)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_text_for_an_image_model_gets_one_line(hwsim_cli, tmp_path, name):
    (tmp_path / name).write_text("sentence,label\ngood,1\n")
    shown = hwsim_cli(f"run digits-vit --data {tmp_path / name}")
    assert (shown.status, shown.err.count("\n")) == (2, 1)
    assert "holds text, but the model takes images" in shown.err


@pytest.mark.parametrize("splitting", ["ByteLevel", "Metaspace", None])
def test_a_long_text_is_tokenized_in_pieces_that_change_no_id(splitting, monkeypatch):
    """The first two put a space before a text. With no splitting, tokens span several words."""
    text = "".join(np.random.default_rng(0).choice([f" {word}" for word in WORDS] + ["\n", " "], 4000))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if splitting:
        backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitting)()
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=120, show_progress=False))
    lengths, ids = [], Tokenizer.ids
    monkeypatch.setattr(Tokenizer, "ids", lambda self, piece: lengths.append(len(piece)) or ids(self, piece))
    monkeypatch.setattr(corpus, "_PIECE_CHARACTERS", 100)
    windows = corpus.windows_of(text, Tokenizer(backend.to_str()), window=len(text))
    assert windows.samples[0]["input_ids"].tolist() == backend.encode(text).ids
    assert max(lengths) < len(text) / 3 or not splitting
