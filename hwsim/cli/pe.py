"""`hwsim pe`: commands for a user's own PE."""

from typing import Annotated

import typer

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, progress, show_json, show_lines
from hwsim.errors import OperandError

pe = typer.Typer(rich_markup_mode=None, help="Check a PE of your own, in Python or Verilog.")
_AGAINST_HELP = "What it should equal: the same spec on the built-in PE, unless given."
_DEPTH_HELP = "The most products in a sum: 4,096 unless given, or more to overflow a PE without a load port."
_EXHAUSTIVE_HELP = "Try every step, or else every pair of operands, up to 2^32 of them. This may take minutes."


@pe.callback(invoke_without_command=True)
def without_a_command(context: typer.Context, plugins: options.Plugins = None) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@pe.command()
def check(
    spec: Annotated[str | None, typer.Argument(metavar="PRESET|FILE", help="The spec with the PE.")] = None,
    hw: Annotated[str | None, typer.Option(metavar="PRESET|FILE", help="The same; int8 if neither is given.")] = None,
    settings: options.Settings = None,
    against: Annotated[str | None, typer.Option(metavar="PRESET|FILE", help=_AGAINST_HELP)] = None,
    against_settings: Annotated[
        list[str] | None,
        typer.Option("--against-set", metavar="KEY=VALUE", help="Change one key of that side. Repeatable."),
    ] = None,
    depth: Annotated[int | None, typer.Option(metavar="K", help=_DEPTH_HELP)] = None,
    sums: Annotated[
        int | None, typer.Option(metavar="N", help="About the most sums in a group: 16,777,216 unless given.")
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help=_EXHAUSTIVE_HELP)] = False,
    exact_nans: Annotated[bool, typer.Option("--exact-nans", help="NaNs of different codes differ.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the random sums.")] = 0,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Compare a PE with a built-in datapath or another PE. The status is 1 if they differ."""
    from hwsim.spec import load_spec
    from hwsim.verify.equivalence import check_pe

    if spec is not None and hw is not None:
        raise OperandError("give the spec once: as the argument or as --hw; the other side is --against")
    found = check_pe(
        load_spec(spec or hw or "int8", options.overrides(settings)),
        against,
        options.overrides(against_settings),
        depth=depth,
        sums=sums,
        exhaustive=exhaustive,
        exact_nans=exact_nans,
        seed=seed,
        progress=progress,
    )
    if as_json:
        show_json(found.to_dict())
    else:
        show_lines(found.lines())
    if not found.is_equal:
        raise typer.Exit(FOUND_A_DIFFERENCE)
