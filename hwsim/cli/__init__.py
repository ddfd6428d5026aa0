"""The `hwsim` command. Commands import the simulator when they run, so that --help is quick."""

import gc
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, NoReturn

import typer

from hwsim import __version__
from hwsim.cli.compare import compare
from hwsim.cli.export import export
from hwsim.cli.faults import faults
from hwsim.cli.first_steps import demo, presets
from hwsim.cli.fit import fit
from hwsim.cli.formats import formats
from hwsim.cli.guard import GuardedCommand, noting_opened_files
from hwsim.cli.identify import identify
from hwsim.cli.options import Plugins
from hwsim.cli.pe import pe
from hwsim.cli.process import outliving_its_reader, stopping_on_signals
from hwsim.cli.run import run
from hwsim.cli.size import size
from hwsim.cli.sweep import sweep
from hwsim.cli.terminal import BAD_INPUT, collecting_warnings, tell
from hwsim.cli.trace import trace
from hwsim.errors import HwsimError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (run, sweep, size, faults, export, trace, compare, identify, fit, presets, demo):
    app.command(cls=GuardedCommand)(command)
app.add_typer(formats, name="formats")
app.add_typer(pe, name="pe")


@app.callback(invoke_without_command=True)
def hwsim(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    plugins: Plugins = None,
) -> None:
    """A bit-accurate simulator of AI accelerator datapaths."""
    if context.invoked_subcommand is None:
        print(f"hwsim {__version__}" if version else context.get_help())


class _CompilingNotice(logging.Handler):
    """Tells the user once that kernels are being compiled."""

    is_told = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.is_told:
            self.is_told = True
            kept = "later runs reuse them"
            lost = "no folder can keep them for later runs, so set NUMBA_CACHE_DIR to a writable one"
            tell(f"compiling kernels for this CPU; {kept if getattr(record, 'is_kept', True) else lost}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """A program that gives its own `arguments` keeps its own handling of signals and of logs."""
    if arguments is None:
        sys.stdout, sys.stderr = outliving_its_reader(sys.stdout), outliving_its_reader(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="replace")  # A Windows pipe has no minus sign, for one.
    if arguments is None:
        # Imports make many objects that last, and each full collection would walk them all.
        gc.set_threshold(*gc.get_threshold()[:2], 100)
        compiling = logging.getLogger("hwsim.compiling")
        compiling.addHandler(_CompilingNotice())
        compiling.setLevel(logging.INFO)
        compiling.propagate = False
    try:
        with (
            stopping_on_signals() if arguments is None else nullcontext(),
            collecting_warnings(),
            noting_opened_files(),
        ):
            status = app(arguments, prog_name="hwsim", standalone_mode=False)
            sys.stdout.flush()
    except HwsimError as error:
        tell(f"error: {error}")
        status = BAD_INPUT
    except typer.TyperException as error:
        tell(f"error: {error.format_message()}")
        status = BAD_INPUT
    except MemoryError:
        tell("error: out of memory; try a smaller --batch-size")
        status = BAD_INPUT
    except OSError as error:
        tell(f"error: {error.filename or 'a file'}: {error.strerror or error}")
        status = BAD_INPUT
    sys.exit(status or 0)
