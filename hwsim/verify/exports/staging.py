"""Putting an export's files in place all together, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hwsim.errors import FileError
from hwsim.io.writing import check_write
from hwsim.verify.exports.manifest import NAME, checksum, read_manifest


def check_target(folder: Path, force: bool) -> None:
    """Clear what a killed export left, and refuse what can be refused before any work is done."""
    if folder.exists() and not folder.is_dir():
        raise FileError(f"{folder} is a file, and an export is a folder")
    for scratch in folder.glob(".hwsim-*.part"):
        if (scratch / "new").is_dir() and not scratch.is_symlink():
            _undo_killed_export(scratch, folder)
    _check_manifest(folder, force)


def _undo_killed_export(scratch: Path, folder: Path) -> None:
    """While the new manifest is still in `scratch`, the swap has not ended: its files go, and the old ones return."""
    if (scratch / "new" / NAME).exists():
        with suppress(FileError):  # The manifest was cut short, so the swap had not begun.
            for file in read_manifest(scratch / "new").files:
                path = folder / file.path
                if not (scratch / "new" / file.path).exists() and path.is_file() and checksum(path) == file.sha256:
                    path.unlink()
                    _remove_if_empty([path.parent] if path.parent != folder else [])
        for old in [path for path in (scratch / "old").rglob("*") if path.is_file()]:
            if not os.path.lexists(path := folder / old.relative_to(scratch / "old")):
                path.parent.mkdir(parents=True, exist_ok=True)
                os.replace(old, path)
    shutil.rmtree(scratch)


def _check_manifest(folder: Path, force: bool) -> None:
    if os.path.lexists(folder / NAME) and not force:
        raise FileError(f"{folder / NAME} exists; give --force to replace that export, or choose another folder")


@contextmanager
def staged(folder: Path, force: bool) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` once the block has succeeded.

    With `force` they replace files of their names, and those of an earlier export go. Other files stay.
    """
    check_target(folder, force)
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    scratch = folder / f".hwsim-{secrets.token_hex(6)}.part"
    try:
        try:
            (scratch / "new").mkdir(parents=True)
            yield scratch / "new"
            _swap(scratch, folder, force)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            _remove_if_empty(missing)
    except OSError as error:
        raise FileError(f"cannot write {folder}: {error.strerror or error}") from error


def _swap(scratch: Path, folder: Path, force: bool) -> None:
    _check_manifest(folder, force)
    check_write(folder / NAME)  # Before it is read here, which would make it an input.
    new = [path.relative_to(scratch / "new") for path in (scratch / "new").rglob("*") if path.is_file()]
    earlier: list[Path] = []
    with suppress(FileError):  # Then nothing says which files were its own.
        earlier = [Path(file.path) for file in read_manifest(folder).files]
    old = [path for path in dict.fromkeys([Path(NAME), *new, *earlier]) if os.path.lexists(folder / path)]
    for path in {*new, *old} - {Path(NAME)}:
        check_write(folder / path)
    for path in old:
        if (folder / path).is_dir() or not force:
            advice = "it is a folder" if (folder / path).is_dir() else "give --force to replace it"
            raise FileError(f"{folder / path} exists; {advice}")
    # The manifest leaves first and comes last, so that a crash in between leaves nothing that passes for an export.
    moves = [(folder / path, scratch / "old" / path) for path in old]
    moves += [(scratch / "new" / path, folder / path) for path in sorted(new, key=lambda path: path == Path(NAME))]
    made = {folder / path.parent for path in new if not (folder / path.parent).exists()}
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))  # First, since Ctrl-C is raised just as a call returns.
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        _remove_if_empty(list(made))
        raise
    _remove_if_empty(list({folder / path.parent for path in old if path.parent.name}))


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
