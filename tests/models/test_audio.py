"""Folders of recordings, and the transcripts or classes that belong to them or to images."""

import json

import numpy as np
import pytest
from PIL import Image

from hwsim.errors import DataError, HwsimWarning, ModelError
from hwsim.models.audio import AudioFeatures
from hwsim.models.data import DataReader
from hwsim.models.preprocess import Preprocess

soundfile = pytest.importorskip("soundfile")
transformers = pytest.importorskip("transformers")

RATE = 16_000
WAVEFORM = AudioFeatures.from_transformers(transformers.Wav2Vec2FeatureExtractor(do_normalize=False))
SPEECH = DataReader(audio=WAVEFORM, task={"kind": "ctc"})
TEXTS = ['she said, "no"', "Café 12"]


def tone(rate=RATE, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def record(path, seconds=0.1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(seconds=seconds), RATE)


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    record(tmp_path / "clips/a.wav", 0.1)
    record(tmp_path / "clips/b.flac", 0.2)
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {"clips/a.txt": 'she said,\n"no"\n', "clips/b.TXT": "\ufeffCafé 12"},
        {"clips/1-2.trans.txt": 'b Café 12\na she said, "no"\n'},
        {"metadata.csv": 'file_name,transcription\nclips/a.wav,"she said, ""no"""\nclips\\b.flac,Café 12\n'},
        {"metadata.csv": 'a|she said, "nope"|she said, "no"\nb|Café twelve|Café 12\n'},
        {"transcripts.tsv": 'client_id\tpath\tsentence\n7\ta.wav\tshe said, "no"\n8\tb.flac\tCafé 12\n'},
        {
            "manifest.jsonl": "\n".join(
                json.dumps({"audio_filepath": f"/old/{x}", "text": y}) for x, y in zip("ab", TEXTS, strict=True)
            )
        },
    ],
    ids=["beside", "LibriSpeech", "audiofolder", "LJSpeech", "Common Voice", "NeMo"],
)
def test_each_layout_gives_the_same_transcripts(folder, files):
    write(folder, files)
    data = SPEECH.open(folder)
    assert [(x.shape, y) for x, y in data.batches(8)] == [((1, 1600), TEXTS[:1]), ((1, 3200), TEXTS[1:])]
    assert not SPEECH.open(folder, for_calibration=True).labelled


def test_channels_are_averaged_and_resampled(tmp_path):
    wave = tone(44_100)
    soundfile.write(tmp_path / "a.wav", np.c_[1.5 * wave, 0.5 * wave], 44_100, "FLOAT")
    found, labels = next(SPEECH.open(tmp_path).batches(1))
    assert (labels, found.dtype) == (None, np.float32)
    np.testing.assert_allclose(found[0, 50:-50], tone()[50:-50], atol=2e-3)


def test_stored_settings_give_whispers_own_features_and_long_recordings_are_left_out(tmp_path):
    source = transformers.WhisperFeatureExtractor(chunk_length=1)
    stored = json.loads(json.dumps(AudioFeatures.from_transformers(source).settings))
    reader = DataReader(audio=AudioFeatures(stored))
    record(tmp_path / "a.wav", 1.1)
    with pytest.raises(DataError, match="longer than the model's 1 seconds"):
        reader.open(tmp_path)
    record(tmp_path / "b.wav")
    write(tmp_path, {"a.txt": "long", "b.txt": "short"})
    with pytest.warns(HwsimWarning, match=r"left out 1 .*a\.wav"):
        ((found, labels),) = reader.open(tmp_path).batches(4)
    expected = source(soundfile.read(tmp_path / "b.wav")[0], sampling_rate=RATE, return_tensors="np")
    assert labels == ["short"]
    np.testing.assert_array_equal(found, expected["input_features"])


def test_stored_settings_name_no_other_class():
    with pytest.raises(ModelError, match="AutoModel is no feature extractor"):
        AudioFeatures({"feature_extractor_type": "AutoModel", "sampling_rate": RATE})(tone())


def test_subfolders_are_classes_and_take_turns(tmp_path):
    for name in ("no/1", "no/2", "Yes/1"):
        record(tmp_path / f"{name}.wav")
    reader = DataReader(class_names=("yes", "no"), audio=WAVEFORM)
    assert reader.open(tmp_path).labels.tolist() == [0, 1, 1]
    write(tmp_path, {"labels.csv": "file,label\nno/2.wav,yes\nYes/1.wav,1\n"})
    assert reader.open(tmp_path).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"clips/a.txt": "one"}, r"b\.flac has no transcript"),
        ({"clips/a.txt": "one", "clips/b.txt": ""}, r"b\.txt is empty"),
        ({"metadata.csv": "file_name,text\nc.wav,one\n"}, r"line 2: the recording 'c\.wav' is missing"),
        ({"metadata.csv": "file_name,text\na.wav,one\na.wav,two\n"}, "line 3: a.wav is listed with another target"),
        ({"metadata.csv": "file_name,words\na.wav,one\n"}, "'words' may hold the texts"),
        ({"clips/c.m4a": "x"}, "convert it to FLAC or WAV"),
        ({"clips/a.wav": "not audio"}, r"cannot use the recording .*a\.wav"),
    ],
)
def test_bad_folders(folder, files, message):
    write(folder, files)
    with pytest.raises(DataError, match=message):
        SPEECH.open(folder)


@pytest.mark.parametrize(("samples", "message"), [([], "holds no sound"), ([0, np.nan], "holds NaN")])
def test_bad_sound(tmp_path, samples, message):
    soundfile.write(tmp_path / "a.wav", np.array(samples, float), RATE, "FLOAT")
    with pytest.raises(DataError, match=message):
        SPEECH.open(tmp_path)


def test_a_table_of_another_name_is_pointed_out_and_can_be_passed(folder):
    write(folder, {"dev.csv": "path,text\nb,two\n"})
    with pytest.warns(HwsimWarning, match=r"dev\.csv is ignored"):
        assert not SPEECH.open(folder).labelled
    assert SPEECH.open(folder / "dev.csv").labels == ["two"]


def test_images_have_texts_in_the_same_ways(tmp_path):
    reader = DataReader(Preprocess(resize=(2, 2), channels=1, rescale=1), task={"kind": "image2text"})
    for name, grey in (("a", 10), ("b", 20)):
        Image.new("L", (4, 4), grey).save(tmp_path / f"{name}.png")
    write(tmp_path, {"a.gt.txt": "ten", "b.gt.txt": "twenty"})
    assert reader.open(tmp_path).labels == ["ten", "twenty"]
    write(tmp_path, {"metadata.csv": "image,caption\nb.png,20\na.png,10\n"})
    images, texts = next(reader.open(tmp_path).batches(2))
    assert (images[:, 0, 0, 0].tolist(), texts) == ([20, 10], ["20", "10"])
