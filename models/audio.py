"""Folders of recordings, with transcripts or classes, and the features that a model takes of them."""

import importlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import DataError, HwsimError, ModelError, first_line, ignoring_warnings, needing_extra, warn
from hwsim.models.classes import ClassLookup
from hwsim.models.dataset import Dataset, Inputs, Labels, Lazy, SampleDataset
from hwsim.models.folders import FileFinder, files_under, in_turn
from hwsim.models.text_files import TEXT_SUFFIXES
from hwsim.models.transcripts import CLASSES, TRANSCRIPTS, check_all_or_none, listed, tables_among, texts_beside

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph")
MAX_SECONDS = 600
MAX_RATE = 768_000
_UNREAD_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".amr")


@dataclass(frozen=True)
class AudioFeatures:
    """A Hugging Face feature extractor, held as its settings so that a saved program can keep it."""

    settings: Mapping[str, Any] = field(repr=False)

    @classmethod
    def from_transformers(cls, source: Any) -> Self:
        settings = {key: x for key, x in source.to_dict().items() if key not in ("mel_filters", "window", "auto_map")}
        # Dither is random noise.
        return cls(json.loads(json.dumps(settings, default=np.ndarray.tolist)) | {"dither": 0.0})

    @property
    def rate(self) -> int:
        return int(self._extractor.sampling_rate)

    @property
    def most_seconds(self) -> float:
        """Whisper hears 30 seconds, and its extractor would cut off the rest."""
        return float(getattr(self._extractor, "n_samples", 0) / self.rate or MAX_SECONDS)

    def __call__(self, waveform: NDArray[np.float32]) -> Inputs:
        with ignoring_warnings():
            outputs = self._extractor(waveform, sampling_rate=self.rate, return_tensors="np")
        # A recording is never padded to fit a batch, so only an extractor that pads by itself needs its mask.
        names = [name for name in outputs if name != "attention_mask" or "input_features" in outputs]
        arrays = {name: np.asarray(outputs[name][0], np.int64 if "mask" in name else np.float32) for name in names}
        return arrays if len(arrays) > 1 else arrays[names[0]]

    @cached_property
    def _extractor(self) -> Any:
        with needing_extra("hf", "reading audio", ModelError):
            transformers = importlib.import_module("transformers")
        try:
            name, rate = self.settings["feature_extractor_type"], self.settings["sampling_rate"]
            source = getattr(transformers, name) if name.endswith("FeatureExtractor") else object
            if not issubclass(source, transformers.SequenceFeatureExtractor):
                raise TypeError(f"{name} is no feature extractor for audio")
            sizes = [self.settings.get(key, 0) for key in ("n_fft", "feature_size", "num_mel_bins", "chunk_length")]
            if not 0 < rate <= MAX_RATE or max(sizes) > 1 << 13:
                raise ValueError("its sizes are past every limit")
            return source(**self.settings)
        except Exception as error:
            raise ModelError(f"the model's feature extractor does not load: {first_line(error)}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with needing_extra("audio", "reading audio", DataError):
        soundfile = importlib.import_module("soundfile")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if not sound.frames or sound.samplerate > MAX_RATE:
                raise ValueError(f"its rate is past {MAX_RATE:,} Hz" if sound.frames else "it holds no sound")
            yield sound
    except HwsimError:
        raise
    except Exception as error:  # The decoder and the feature extractor raise many kinds.
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or first_line(error)
        raise DataError(f"cannot use the recording {path}: {reason}") from error


def read_features(path: Path, features: AudioFeatures) -> Inputs:
    """The channels are averaged, and resampled to the model's rate."""
    from scipy.signal import resample_poly

    with _opened(path) as sound:
        waveform = sound.read(dtype="float32", always_2d=True).mean(axis=1)
        if not np.isfinite(waveform).all():
            raise ValueError("it holds NaN or an infinity")
        common = math.gcd(features.rate, sound.samplerate)
        return features(resample_poly(waveform, features.rate // common, sound.samplerate // common))


def open_audio(
    path: Path, features: AudioFeatures, class_names: Sequence[str] | None, with_labels: bool, limit: int | None
) -> Dataset:
    """A folder, or a table that lists recordings. Targets are classes if the model has some, or else transcripts."""
    if not path.is_dir() and path.suffix.lower() not in TEXT_SUFFIXES:
        raise DataError(f"the model takes audio; pass the folder that holds {path.name}, or a table that lists files")
    folder = path if path.is_dir() else path.parent
    files = files_under(folder)
    recordings = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
    targets: dict[Path, str] = {}
    if tables := tables_among(path, files):
        finder = FileFinder(recordings, "recording")
        recordings, targets = listed(tables, finder, CLASSES if class_names else TRANSCRIPTS, with_labels)
    elif unread := [file for file in files if file.suffix.lower() in _UNREAD_SUFFIXES]:
        raise DataError(f"{unread[0]} is in a format that is not read; convert it to FLAC or WAV, or move it away")
    elif not recordings:
        raise DataError(f"{folder} holds no recordings ({', '.join(AUDIO_SUFFIXES)})")
    elif class_names:
        targets = {file: file.relative_to(folder).parts[0] for file in recordings if file.parent != folder}
        groups = [[file for file in recordings if targets.get(file) == name] for name in {*targets.values(), None}]
        recordings = in_turn(sorted(groups))
    elif with_labels:
        targets = texts_beside(recordings, files)
    if not with_labels:
        targets = {}
    check_all_or_none(recordings, targets, "class" if class_names else "transcript")
    recordings = _short_enough(recordings, features.most_seconds, limit)
    labels: Labels | None = [targets[file] for file in recordings] if targets else None
    if targets and class_names:
        lookup = ClassLookup(class_names, targets.values())
        labels = np.array([lookup.index(targets[file], str(file)) for file in recordings], np.int64)
    return SampleDataset.of(Lazy(lambda n: read_features(recordings[n], features), range(len(recordings))), labels)


def _short_enough(recordings: Sequence[Path], most_seconds: float, limit: int | None) -> list[Path]:
    """A recording that is cut short no longer matches its transcript, so long ones are left out."""
    kept: list[Path] = []
    long: list[Path] = []
    for recording in recordings:
        if len(kept) == limit:
            break
        with _opened(recording) as sound:
            (kept if sound.frames <= most_seconds * sound.samplerate else long).append(recording)
    if not kept:
        raise DataError(
            f"every recording, such as {long[0]}, is longer than the model's {most_seconds:g} seconds; cut them"
        )
    if long:
        warn(f"left out {len(long):,} recordings that are longer than {most_seconds:g} seconds, such as {long[0]}")
    return kept
