"""From Verilog sources to a netlist: Yosys runs in a child process, and its result is cached by the sources' hash."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from hwsim.errors import HwsimError, SpecError, first_line, needing_extra
from hwsim.io.writing import replacing
from hwsim.pe.netlist import GATE_INPUTS, MAX_GATES, Netlist, netlist_of

MAX_SECONDS, MAX_SOURCE_BYTES, _MAX_MEMORY_BYTES = 180, 64 << 20, 8 << 30
_JOB = Path(__file__).with_name("yosys_job.py")
_STRING = re.compile(rb'"([^"\n\0]{1,255})"')
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
# A file whose name a macro or an expression puts together cannot be found without elaborating.
_COMPUTED_FILE = re.compile(rb'`include\s*[^"\s]|\$readmem[hb]\s*\(\s*[^"\s]')


def synthesize(recipe: dict[str, Any]) -> Netlist:
    """`recipe` has the spec's keys pe.verilog, top, ports, parameters, defines, include_dirs and ties."""
    with needing_extra("verilog", "a PE in Verilog", SpecError):
        import platformdirs

        version = metadata.version("pyosys")  # Its absence is an ImportError too.
    for path in (*recipe["verilog"], *recipe["include_dirs"]):
        if re.search(r"[*?,]|\.\.\.", path):
            raise SpecError(f"slang would read {path} as a pattern or a list; use a path without *, ?, a comma or ...")
    if missing := [path for path in recipe["include_dirs"] if not os.path.isdir(path)]:
        raise SpecError(f"pe.include_dirs: there is no folder {missing[0]}")
    sources = _sources(recipe)
    code = [_COMMENT.sub(b"", text) for text in sources.values()]
    _check_parameters(recipe, b"\n".join(code))
    contents = {str(path): hashlib.sha256(text).hexdigest() for path, text in sources.items()}
    key = json.dumps([recipe, contents, version, hashlib.sha256(_JOB.read_bytes()).hexdigest()], sort_keys=True)
    cached = platformdirs.user_cache_path("hwsim") / "netlists" / hashlib.sha256(key.encode()).hexdigest()
    is_cacheable = not any(map(_COMPUTED_FILE.search, code))
    with suppress(OSError, ValueError):
        if is_cacheable:
            return netlist_of(cached.read_text("ascii"))
    text = Netlist.text_of(_run_yosys(recipe) | {"recipe": recipe})
    with suppress(OSError, HwsimError):  # Without a cache, only the next run is slower.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with replacing(cached) as scratch:
            scratch.write_text(text, "ascii")
    return netlist_of(text)


def _sources(recipe: dict[str, Any]) -> dict[Path, bytes]:
    """The listed files, and each file that a string in them names, as includes and $readmemh do."""
    found: dict[Path, bytes] = {}
    queue, folders = list(map(Path, recipe["verilog"])), list(map(Path, recipe["include_dirs"]))
    for path in queue:
        if path in found:
            continue
        if not path.is_file():
            raise SpecError(f"pe.verilog: there is no file {path}")
        if path.stat().st_size + sum(map(len, found.values())) > MAX_SOURCE_BYTES:
            raise SpecError(f"with {path}, the sources pass the limit of {MAX_SOURCE_BYTES:,} bytes")
        found[path] = path.read_bytes()
        for name in map(os.fsdecode, set(_STRING.findall(found[path]))):
            beside = (Path(os.path.normpath(folder / name)) for folder in (path.parent, queue[0].parent, *folders))
            queue += [one for one in beside if os.path.isfile(one)]
    return found


def _check_parameters(recipe: dict[str, Any], code: bytes) -> None:
    """slang passes over a parameter that the module does not have."""
    top = re.search(rb"\bmodule\s+%s\b.*?\bendmodule\b" % re.escape(recipe["top"].encode()), code, re.DOTALL)
    declared = b" ".join(re.findall(rb"\bparameter\b[^;]*|#\s*\(.*?\)\s*\(", top[0], re.DOTALL)) if top else b""
    for name in recipe["parameters"] if top else ():
        if not re.search(rb"\b%s\b" % re.escape(name.encode()), declared):
            raise SpecError(f"pe.parameters: the module {recipe['top']} has no parameter {name}")


def _run_yosys(recipe: dict[str, Any]) -> dict[str, Any]:
    limits = {"max_gates": MAX_GATES, "max_seconds": MAX_SECONDS, "max_bytes": _MAX_MEMORY_BYTES}
    with tempfile.TemporaryDirectory(prefix="hwsim-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(recipe | limits | {"gates": list(GATE_INPUTS)}), "utf-8")
        too_large = f"{recipe['top']} is too large; tie its modes in pe.ties, or take fewer products at a time"
        try:
            done = subprocess.run(
                [sys.executable, "-P", str(_JOB), name],
                cwd=Path(recipe["verilog"][0]).parent,  # $readmemh looks there.
                env=os.environ | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=MAX_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SpecError(f"Yosys passed its limit of {MAX_SECONDS} seconds: {too_large}") from None
        if not (folder / "result.json").exists():
            log = (done.stdout + done.stderr).decode(errors="replace")
            if found := re.search(r"^(?:(.+?):(\d+)(?::\d+)?: )?(?:ERROR|error): (.*)", log, re.MULTILINE):
                raise SpecError(f"{found[1]}, line {found[2]}: {found[3]}" if found[1] else found[3])
            last = first_line(Exception("\n".join(done.stderr.decode(errors="replace").splitlines()[-1:])))
            raise SpecError(f"Yosys ended with status {done.returncode} ({last}); perhaps {too_large}")
        result: dict[str, Any] = json.loads((folder / "result.json").read_text("utf-8"))
    if "error" in result:
        raise SpecError(result["error"])
    return result
