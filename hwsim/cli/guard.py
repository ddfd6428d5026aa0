"""The guard on every flag that writes: a command never replaces its inputs, nor a stranger's file unless forced."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from hwsim.errors import FileError
from hwsim.io.writing import REPORT_MARK, guarding


def _is_program(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    from hwsim.graph.storage import KIND

    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        return bool((file.metadata() or {}).get("kind") == KIND)
    return False


def _is_sweep_table(path: Path) -> bool:
    with open(path, "rb") as file:
        return re.fullmatch(rb"model,.*,output_sha256,pareto,error\r?\n", file.readline(1 << 16)) is not None


def _is_report(path: Path) -> bool:
    """The mark is in the metadata, which a PDF has at its end."""
    with open(path, "rb") as file:
        if path.suffix.lower() == ".pdf":
            file.seek(max(0, path.stat().st_size - (1 << 16)))
            return f"/Creator ({REPORT_MARK})".encode() in file.read()
        return REPORT_MARK.encode() in file.read(1024)


@dataclass(frozen=True)
class OutputKind:
    """What a flag writes."""

    is_folder: bool = False
    is_own: Callable[[Path], bool] = lambda path: False
    """Whether hwsim wrote this file, as this kind of output. People edit specs, so those are never its own."""


_FILE, _EXPORT, _STORE = OutputKind(), OutputKind(is_folder=True), OutputKind(is_folder=True)
OUTPUTS = {
    "save": OutputKind(is_own=_is_program),
    "csv": OutputKind(is_own=_is_sweep_table),
    "report": OutputKind(is_own=_is_report),
    "vcd": _FILE,
    "out": _FILE,
    "table": _FILE,
    "vectors": _EXPORT,
    "export out": _EXPORT,
    "sweep out": _STORE,
    "faults out": _STORE,
}
"""What each flag writes, by its parameter's name, or by the command's and the parameter's."""
_INPUTS = (
    *("model", "source", "hw", "plugins", "data", "calibration", "preprocess", "energy", "liberty"),
    *("expected", "second", "third", "measured", "files", "a", "b", "c", "bias", "scale", "zero_point", "log", "dumps"),
)
_VERILOG_SUFFIXES = (".v", ".sv", ".vh", ".svh")
_opened: list[set[str]] = []


@functools.cache
def _start_auditing() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _opened and not isinstance(arguments[0], int):
            _opened[-1].add(os.fsdecode(arguments[0]))

    sys.addaudithook(audit)  # A hook cannot be removed, so there is one for the process.


@contextmanager
def noting_opened_files() -> Iterator[None]:
    """This finds the inputs that no argument names, such as the checkpoint that a model's function loads."""
    _start_auditing()
    _opened.append(set())
    try:
        yield
    finally:
        _opened.pop()


def _is_same(path: Path, other: str | Path) -> bool:
    try:
        return os.path.samefile(path, other)
    except (OSError, ValueError):
        return False


def _names_external_data(model: Path, path: Path) -> bool:
    """ONNX stores the file's name in a protobuf field that follows the key `location`."""
    places = re.findall(rb"location\x12[\x80-\xff]?[\x00-\x7f]([^\x00-\x1f]+)", model.read_bytes())
    return any(os.fsencode(path.name) in place for place in places)


@dataclass
class Guard:
    outputs: dict[str, tuple[Path, OutputKind]]
    """The path and the kind of each output, by flag."""
    inputs: list[Path]
    force: bool
    written: set[Path] = field(default_factory=set)

    @classmethod
    def of(cls, command: str, given: Mapping[str, Any], plugins: list[str]) -> "Guard":
        kinds = {name: OUTPUTS.get(f"{command} {name}", OUTPUTS.get(name)) for name in given}
        outputs = {f"--{x}": (Path(given[x]), kind) for x, kind in kinds.items() if kind and given[x] is not None}
        inputs = [Path(path) for path in plugins]
        for name in _INPUTS:
            for text in given[name] if isinstance(given.get(name), list | tuple) else [given.get(name)]:
                # The second form is FILE:NAME.
                for path in filter(None, (text, str(text or "").rpartition(":")[0])):
                    path = Path(os.path.expanduser(path))
                    # A preset or a built-in model may share its name with a folder.
                    if name not in ("hw", "model", "preprocess") or path.is_file() or (path / "config.json").exists():
                        inputs.append(path)
        return cls(outputs, inputs, bool(given.get("force")))

    def check_before_work(self) -> None:
        """A slip in a name must not cost an hour's results."""
        flags: dict[Path, str] = {}
        folders = [path.resolve() for path, kind in self.outputs.values() if kind.is_folder]
        for flag, (path, kind) in self.outputs.items():
            if (other := flags.setdefault(path.resolve(), flag)) != flag:
                raise FileError(f"{flag} {path} would replace {other}'s output; name another")
            if kind.is_folder:
                if any(_is_same(path, one) for one in self.inputs):
                    raise FileError(f"{flag} {path} would replace an input; name another")
            elif (path.exists() and not path.is_file()) or not (
                path.parent.is_dir() or path.parent.resolve() in folders
            ):
                raise FileError(f"cannot write {path}: {flag} takes a file in a folder that exists")
            else:
                self._check(flag, path)

    def check_write(self, path: Path) -> None:
        """By now the command has read the inputs that no argument names, and knows the names of its plots."""
        if flag := self._flag_of(path):
            if path.resolve() in self.written:
                raise FileError(f"{flag} {path} would replace another of this command's outputs; name another")
            self.written.add(path.resolve())
            self._check(flag, path)

    def _flag_of(self, path: Path) -> str | None:
        """The flag that writes a path. A store's points and a spec's arrays have none: their contents name them."""
        for flag, (target, kind) in sorted(self.outputs.items(), key=lambda item: item[1][1].is_folder):
            is_plot = flag == "--report" and path.parent == target.parent and path.stem.startswith(f"{target.stem}-")
            is_plot &= path.suffix == target.suffix
            if path == target or is_plot or (kind is _EXPORT and path.is_relative_to(target)):
                return flag
        return None

    def _check(self, flag: str, path: Path) -> None:
        if not path.is_file():
            return
        # Yosys opens included files in another process, and a saved program's sources are not opened at all.
        if {path.suffix.lower(), path.resolve().suffix.lower()}.intersection(_VERILOG_SUFFIXES):
            raise FileError(f"{flag} {path} would replace a Verilog source; name another")
        target, kind = self.outputs[flag]
        with noting_opened_files():  # Looking at the file does not make it an input.
            is_own = (target / "manifest.json").exists() if kind is _EXPORT else kind.is_own(path)
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        read: list[str | Path] = [*self.inputs, *_opened[-1], *(filter(None, modules) if path.suffix == ".py" else ())]
        folders = path.resolve().parents, path.absolute().parents
        is_in_input = any(_is_same(folder, one) for chain in folders for folder in chain for one in self.inputs)
        if any(_is_same(path, one) for one in read) or (not is_own and (is_in_input or self._may_be_weights(path))):
            raise FileError(f"{flag} {path} would replace an input; name another")
        if not (is_own or self.force):
            raise FileError(f"{path} exists; give --force to replace it")

    def _may_be_weights(self, path: Path) -> bool:
        """The safetensors and onnx libraries open files without Python, so nothing shows that they did."""
        models = [one for one in self.inputs if one.is_file()]
        if path.suffix == ".safetensors" and any(one.suffix == ".py" for one in models):
            return True
        return any(one.suffix == ".onnx" and _names_external_data(one, path) for one in models)


class GuardedCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        guard = Guard.of(self.name or "", ctx.params, ctx.meta.get("plugins", []))
        guard.check_before_work()
        with guarding(guard.check_write):
            return super().invoke(ctx)
