"""From Verilog sources to a netlist: Yosys runs in a child process, and its result is cached by the sources' hash."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from hwsim.errors import HwsimError, SpecError, first_line, needing_extra, printable
from hwsim.io import StrPath
from hwsim.io.text import read_text
from hwsim.io.writing import read_cached, write_cached
from hwsim.pe.netlist import CONTROL_ROLES, GATE_INPUTS, MAX_GATES, Netlist, netlist_of

MAX_SECONDS, MAX_SOURCE_BYTES, _MAX_MEMORY_BYTES = 180, 64 << 20, 4 << 30
MAX_LIBERTY_BYTES = 256 << 20
_JOB = Path(__file__).with_name("yosys_job.py")
_SIZE_REMEDY = "tie its modes in pe.ties, or take fewer products at a time"
_FILE_READ = re.compile(rb'(?:`include|\$readmem[hb]\s*\(?)\s*(?:"([^"\\\n\0]+)")?')
"""The group is empty where a macro or an expression puts the file's name together."""
_SIMULATION_ONLY = re.compile(rb"SYNTHESIS|translate_off|synthesis_off")
_DIAGNOSTIC = re.compile(r"^(?:(.+?):(\d+)(?::\d+)?: )?(?:ERROR|error): (.*?)(?: \[-\S*\])?$", re.MULTILINE)
_REMEDIES = {
    "cannot be matched to any signal": "; the first `if` must test the asynchronous reset alone; use `else if`",
    "unsupported system task": "; put code for simulation under `ifndef SYNTHESIS",
    "limit of": "; the design is too large, or a loop has no constant bound",
    "unknown module": "; list its file in pe.verilog",
    "No such file or directory": "; list its folder in pe.include_dirs",
}


class _UnreadableSourceError(SpecError):
    """slang or Yosys stopped with an error of its own."""


def synthesize(recipe: dict[str, Any]) -> Netlist:
    """`recipe` has the spec's keys pe.verilog, top, ports, parameters, defines, include_dirs and ties."""
    with needing_extra("verilog", "a PE in Verilog", SpecError):
        version = metadata.version("pyosys")  # Its absence is an ImportError.
    _check_paths(recipe)
    sources = _sources(recipe)
    hashes = {path: hashlib.sha256(text).hexdigest() for path, text in (sources | {"": _JOB.read_bytes()}).items()}
    digest = hashlib.sha256(json.dumps([recipe, hashes, version], sort_keys=True).encode()).hexdigest()
    may_be_cached = _names_its_files(recipe, sources)
    with suppress(ValueError):
        if may_be_cached and (cached := read_cached("netlists", digest)):
            return netlist_of(cached.decode("ascii"))
    text = Netlist.text_of(_netlist_fields(recipe, sources) | {"recipe": recipe, "digest": digest})
    with suppress(OSError, HwsimError):
        if may_be_cached and _sources(recipe) == sources:  # The user may have saved a file meanwhile.
            write_cached("netlists", digest, text.encode("ascii"))
    return netlist_of(text)


def cell_area(netlist: Netlist, liberty: StrPath) -> float:
    """The area of the netlist in a Liberty file's cells, in that file's unit, which is µm² by custom."""
    return _cell_area(netlist, read_text(liberty, MAX_LIBERTY_BYTES), str(liberty))


@lru_cache(maxsize=8)
def _cell_area(netlist: Netlist, cells: str, name: str) -> float:
    with needing_extra("verilog", "a Liberty file", SpecError):
        metadata.version("pyosys")
    fields = {key: getattr(netlist, key) for key in ("widths", "next_state", "gates", "out")}
    with tempfile.TemporaryDirectory(prefix="hwsim-") as folder:
        (path := Path(folder, "cells.lib")).write_text(cells, "utf-8")
        try:
            return float(_run_yosys({"verilog": [str(path)], "top": netlist.recipe["top"], "netlist": fields})["area"])
        except SpecError as error:
            raise SpecError(f"{name} cannot give {netlist.recipe['top']} an area: {error}") from error


def _check_paths(recipe: dict[str, Any]) -> None:
    for key, special in (("verilog", r"[*?]|\.\.\."), ("include_dirs", r"[*?,]|\.\.\.")):
        for path in recipe[key]:
            if found := re.search(special, path):
                raise SpecError(f"pe.{key}: slang would read the '{found[0]}' in {path} as a pattern; rename it")
    if missing := [path for path in recipe["include_dirs"] if not os.path.isdir(path)]:
        raise SpecError(f"pe.include_dirs: there is no folder {missing[0]}")


def _sources(recipe: dict[str, Any]) -> dict[str, bytes]:
    """Read the listed files, and every file that an `include or a $readmemh in them could mean."""
    found: dict[str, bytes] = {}
    queue, size = list(recipe["verilog"]), 0
    for path in queue:
        if path in found:
            continue
        if not os.path.isfile(path):
            raise SpecError(f"pe.verilog: there is no file {path}")
        if (size := size + os.path.getsize(path)) > MAX_SOURCE_BYTES:
            raise SpecError(f"with {path}, the sources pass the limit of {MAX_SOURCE_BYTES:,} bytes")
        try:
            found[path] = Path(path).read_bytes()
        except OSError as error:
            raise SpecError(f"pe.verilog: cannot read {path}: {error.strerror}") from None
        folders = [*map(os.path.dirname, (path, os.path.realpath(path), queue[0])), *recipe["include_dirs"]]
        for name in filter(None, _FILE_READ.findall(found[path])):
            candidates = (os.path.realpath(os.path.join(folder, os.fsdecode(name))) for folder in folders)
            queue += [one for one in candidates if os.path.exists(one) and not os.path.isdir(one)]
    return found


def _names_its_files(recipe: dict[str, Any], sources: dict[str, bytes]) -> bool:
    """Otherwise only elaboration can tell which files the design reads, and a cached netlist could be stale."""
    return all(all(_FILE_READ.findall(text)) for text in (json.dumps(recipe).encode(), *sources.values()))


def _netlist_fields(recipe: dict[str, Any], sources: dict[str, bytes]) -> dict[str, Any]:
    """The sources are read as a simulator reads them, unless their code for simulation alone is no hardware."""
    if "SYNTHESIS" not in recipe["defines"]:
        try:
            return _run_yosys(recipe | {"as_a_simulator": True})
        except _UnreadableSourceError:
            if not any(map(_SIMULATION_ONLY.search, sources.values())):
                raise
    return _run_yosys(recipe | {"as_a_simulator": False})


def _run_yosys(job: dict[str, Any]) -> dict[str, Any]:
    limits = {"max_gates": MAX_GATES, "max_seconds": MAX_SECONDS, "max_bytes": _MAX_MEMORY_BYTES}
    names = {"gates": list(GATE_INPUTS), "control_roles": CONTROL_ROLES, "size_remedy": _SIZE_REMEDY}
    with tempfile.TemporaryDirectory(prefix="hwsim-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job | limits | names), "utf-8")
        try:
            done = subprocess.run(
                [sys.executable, "-P", str(_JOB), name],
                cwd=Path(job["verilog"][0]).parent,  # $readmemh looks there.
                env=os.environ | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=2 * MAX_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _too_large(job) from None
        if not (folder / "result.json").exists():
            raise _failure(done, job)
        result: dict[str, Any] = json.loads((folder / "result.json").read_text("utf-8"))
    if "error" in result:
        raise SpecError(printable(result["error"]))
    return result


def _too_large(job: dict[str, Any]) -> SpecError:
    return SpecError(f"{job['top']} is too large: Yosys passed its limit of time or memory; {_SIZE_REMEDY}")


def _failure(done: subprocess.CompletedProcess[bytes], job: dict[str, Any]) -> SpecError:
    log = done.stdout.decode(errors="replace")
    if -done.returncode == getattr(signal, "SIGXCPU", None) or re.search("bad_alloc|MemoryError", log):
        return _too_large(job)
    if done.returncode < 0:
        return SpecError(f"Yosys crashed on {job['top']} (signal {-done.returncode}); perhaps a loop has no bound")
    if not (found := _DIAGNOSTIC.search(log)):
        last = first_line(Exception(log.strip().rpartition("\n")[2]))
        return _UnreadableSourceError(f"Yosys ended with status {done.returncode} on {job['top']}: {printable(last)}")
    path, line, message = Path(found[1] or "").name, found[2], printable(first_line(Exception(found[3])))
    if path in ("pe.parameters", "<command-line>"):
        return _UnreadableSourceError(f"pe.parameters: {message}")
    if message.endswith("is not a valid top-level module"):
        return _UnreadableSourceError(
            f"pe.top: the sources have no module {job['top']}, or pe.parameters lacks one that has no default"
        )
    message += "".join(remedy for symptom, remedy in _REMEDIES.items() if symptom in message)
    return _UnreadableSourceError(f"{found[1]}, line {line}: {message}" if path else message)
