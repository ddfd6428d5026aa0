"""Texts whose targets are other texts, or a tag on each word."""

import json
from dataclasses import replace

import pytest

from hwsim.errors import DataError, HwsimWarning
from hwsim.models.data import DataReader
from hwsim.models.tokenizer import Tokenizer

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ann", "##a", "saw", "rome", "say", ":", "#"]
TOKENIZER = Tokenizer.from_transformers(transformers.BertTokenizer(vocab={x: i for i, x in enumerate(WORDS)}))
WRITER = DataReader(tokenizer=TOKENIZER, task={"kind": "text2text"})
TAGGER = DataReader(None, ("O", "B-PER", "B-LOC"), TOKENIZER, task={"kind": "tokens"})


def opened(reader, path, text):
    path.write_text(text, encoding="utf-8")
    data = reader.open(path)
    texts = [" ".join(WORDS[i] for i in x["input_ids"][0, 1:-1]) for x, _ in data.batches(1)]
    return texts, data.labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "source\ttarget\nAnn saw\t12\nRome\tRom, ja\n"),
        ("a.txt", "Ann saw\t12\nRome\tRom, ja\n"),
        ("a.csv", 'id,Highlights,Article\r\n1,12,Ann saw\r\n2,"Rom, ja",Rome\r\n'),
        ("a.jsonl", '{"input": "Ann saw", "output": 12}\n{"input": "Rome", "output": "Rom, ja"}\n'),
    ],
)
def test_each_form_gives_the_same_pairs(tmp_path, name, text):
    found = opened(replace(WRITER, prefix="say:"), tmp_path / name, text)
    assert found == (["say : ann saw", "say : rome"], ["12", "Rom, ja"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "Anna B-PER\nsaw O\n\n# O\nRome B-LOC\n"),
        ("a.txt", "-DOCSTART- -X- -X- O\n\nAnna NNP B-NP B-PER\nsaw VBD B-VP O\n\n# SYM O O\nRome NNP B-NP B-LOC\n"),
        ("a.tsv", "word\ttag\r\nAnna\tB-PER\r\nsaw\tO\r\n\t\r\n#\tO\r\nRome\tB-LOC\r\n"),
        ("a.iob2", "# sent_id = 1\n1\tAnna\tB-PER\t-\n2\tsaw\tO\t-\n\n1\t#\tO\t-\n2\tRome\tB-LOC\t-\n"),
        ("a.jsonl", '{"tokens":["Anna","saw"],"ner_tags":[1,0]}\n{"words":["#","Rome"],"tags":["O","B-LOC"]}'),
    ],
)
def test_each_form_tags_the_first_piece_of_each_word(tmp_path, name, text):
    texts, tags = opened(TAGGER, tmp_path / name, text)
    assert texts == ["ann ##a saw", "# rome"]
    assert [x.tolist() for x in tags] == [[-100, 1, -100, 0, -100], [-100, 0, 2, -100]]


def test_words_past_the_context_lose_their_tags(tmp_path):
    short = replace(TAGGER, tokenizer=replace(TOKENIZER, context=4))
    with pytest.warns(HwsimWarning, match="truncated 1 of 1"):
        _, (tags,) = opened(short, tmp_path / "a.conll", "Ann B-PER\nsaw O\nRome B-LOC\n")
    assert tags.tolist() == [-100, 1, 0, -100]


@pytest.mark.parametrize("kind", ["text2text", "tokens", "embedding"])
def test_plain_texts_have_no_targets(tmp_path, kind):
    reader = replace(TAGGER, task={"kind": kind})
    assert opened(reader, tmp_path / "a.txt", "Ann saw\n\nsay Rome\n") == (["ann saw", "say rome"], None)


@pytest.mark.parametrize(
    ("reader", "name", "text", "message"),
    [
        (WRITER, "a.tsv", "source\ttarget\nAnn\tx\nRome\t\n", "line 3: the target is missing"),
        (WRITER, "a.tsv", "en\tde\nAnn saw\tAnn sah\n", "head them 'source' and 'target'"),
        (WRITER, "a.csv", "source,german\nAnn,Ann\n", "'german' may hold the targets"),
        (WRITER, "a.jsonl", json.dumps({"source": "Ann", "target": ["x", "y"]}), "the target is not one string"),
        (TAGGER, "a.conll", "Ann B-PER\nsaw O\nRome B-ORG\n", "line 3: 'B-ORG' is neither"),
        (TAGGER, "a.conll", "Ann B-PER\nsaw O\nRome\n", "line 3: 1 cells in a table of 2 columns"),
        (TAGGER, "a.conll", "Ann NNP\nsaw VBD\n", "no column holds the model's classes"),
        (TAGGER, "a.jsonl", json.dumps({"tokens": ["Ann", "saw"], "tags": [1]}), "line 1: 2 words have 1 tags"),
        (TAGGER, "a.csv", "word,tag\nAnn,B-PER\n", "save tagged words as .conll"),
        (replace(TAGGER, prefix="say:"), "a.conll", "Ann B-PER\n", "--prefix goes before each text"),
    ],
)
def test_bad_files(tmp_path, reader, name, text, message):
    with pytest.raises(DataError, match=message):
        opened(reader, tmp_path / name, text)
