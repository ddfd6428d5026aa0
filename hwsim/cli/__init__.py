"""The `hwsim` command. Commands import the simulator when they run, so that --help is quick."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from hwsim import __version__
from hwsim.cli.demo import demo
from hwsim.cli.formats import formats
from hwsim.cli.presets import presets
from hwsim.cli.run import run
from hwsim.cli.terminal import BAD_INPUT, Plugins, tell
from hwsim.errors import HwsimError, HwsimWarning

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (run, presets, demo):
    app.command()(command)
app.add_typer(formats, name="formats")


@app.callback(invoke_without_command=True)
def hwsim(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    plugins: Plugins = None,
) -> None:
    """A bit-accurate simulator of AI accelerator datapaths."""
    if context.invoked_subcommand is None:
        print(f"hwsim {__version__}" if version else context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        # Warnings come last, beside the results that they concern. An error stands alone.
        with warnings.catch_warnings(record=True) as caught:
            status = app(arguments, prog_name="hwsim", standalone_mode=False)
            sys.stdout.flush()
        for warning in caught:
            if not status and issubclass(warning.category, HwsimWarning):
                tell(f"warning: {warning.message}")
    except HwsimError as error:
        tell(f"error: {error}")
        status = BAD_INPUT
    except typer.TyperException as error:
        tell(f"error: {error.format_message()}")
        status = BAD_INPUT
    except MemoryError:
        tell("error: out of memory; try a smaller --batch-size")
        status = BAD_INPUT
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status or 0)
