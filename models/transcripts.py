"""The text that belongs to each recording or image: from a table that lists the files, or from files beside them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hwsim.errors import DataError, warn
from hwsim.models.dataset import Dataset
from hwsim.models.folders import FileFinder, files_under, images_among, of_images
from hwsim.models.labels_csv import LABEL_HEADINGS, read_sheet
from hwsim.models.preprocess import Preprocessor
from hwsim.models.text_files import TEXT_SUFFIXES, Headings, numbered_lines, read_rows

_TABLE_STEMS = ("metadata", "manifest", "transcripts", "transcriptions", "captions", "labels")
_BESIDE = (".txt", ".lab", ".normalized.txt", ".gt.txt")
_FILE_HEADINGS = (
    *("filename", "file", "path", "filepath", "audiofilepath", "audiopath", "wavfilename", "imagepath"),
    *("audio", "wav", "image", "id"),
)
_TEXT_HEADINGS = ("transcription", "transcript", "text", "sentence", "normalizedtext", "caption")
_FILES = tuple((name,) for name in _FILE_HEADINGS)
TRANSCRIPTS = Headings(_FILES, _TEXT_HEADINGS, ("file_name", "text"))
CLASSES = Headings(_FILES, LABEL_HEADINGS, ("file_name", "label"))


def open_captioned(path: Path, preprocess: Preprocessor, with_labels: bool) -> Dataset:
    """Images, each with the text that a model should write of it. `path` is a folder, or a table that lists them."""
    if not path.is_dir() and path.suffix.lower() not in TEXT_SUFFIXES:
        raise DataError(f"the model takes images; pass the folder that holds {path.name}, or a table that lists files")
    files = files_under(path if path.is_dir() else path.parent)
    images = images_among(files)
    if tables := tables_among(path, files):
        images, texts = listed(tables, FileFinder(images, "image"), TRANSCRIPTS, with_labels)
    elif not images:
        raise DataError(f"{path} holds no images")
    else:
        texts = texts_beside(images, files) if with_labels else {}
    check_all_or_none(images, texts, "text")
    return replace(of_images(images, preprocess), labels=[texts[image] for image in images] if texts else None)


def tables_among(path: Path, files: Sequence[Path]) -> list[Path]:
    """`path` if it is a table, and otherwise those of its `files` that are named like one."""
    if not path.is_dir():
        return [path]
    return [file for file in files if file.suffix.lower() in TEXT_SUFFIXES and file.stem.lower() in _TABLE_STEMS]


def listed(
    tables: Sequence[Path], finder: FileFinder, headings: Headings, with_labels: bool
) -> tuple[list[Path], dict[Path, str]]:
    """The files that the tables list, and the target of each that has one."""
    samples, targets = [], dict[Path, str]()
    for table in tables:
        for row in read_rows(table, None, with_labels, headings):
            where = f"{table}, line {row.line}"
            samples.append(file := finder.find(row.texts[0], table.parent, where))
            if with_labels and row.label and targets.setdefault(file, row.label) != row.label:
                raise DataError(f"{where}: {file.name} is listed with another target above")
    return samples, targets


def texts_beside(samples: Sequence[Path], files: Sequence[Path]) -> dict[Path, str]:
    """A text file with the sample's name, or lines of a name and its words, as LibriSpeech and Kaldi have them."""
    by_name: dict[Path, str] = {}
    for file in files:
        if file.name.lower().endswith("trans.txt") or file.name == "text":
            for _, line in numbered_lines(read_sheet(file).text):
                name, *words = line.split()
                by_name[file.parent / name] = " ".join(words)
    present, found = {file.with_suffix(file.suffix.lower()): file for file in files}, {}
    for sample in samples:
        stems = sample.with_suffix(""), sample
        if beside := next(filter(None, (present.get(Path(f"{stem}{end}")) for stem in stems for end in _BESIDE)), None):
            found[sample] = " ".join(read_sheet(beside).text.split())
        elif text := by_name.get(stems[0]) or by_name.get(sample):
            found[sample] = text
    if not found and (unread := [file for file in files if file.suffix.lower() in TEXT_SUFFIXES]):
        warn(f"{unread[0]} is ignored; if it lists the files and their texts, pass it in place of the folder")
    return found


def check_all_or_none(samples: Sequence[Path], targets: dict[Path, str], what: str) -> None:
    if targets and (bare := next((file for file in samples if file not in targets), None)):
        raise DataError(f"{bare} has no {what}, though other files have")
