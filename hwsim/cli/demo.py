"""`hwsim demo`."""

from hwsim.cli.terminal import progress, show, tell

_MODELS = ("digits-resnet", "digits-vit")
_WIDTHS = (32, 24, 20, 19, 18, 17, 16, 14)


def demo() -> None:
    """Narrow the accumulator under two built-in networks, and watch accuracy hold and then collapse."""
    tell("Running the built-in networks. The first run can take a minute.")

    from rich.console import Group
    from rich.text import Text

    from hwsim.cli.preparation import Request, prepare
    from hwsim.graph.tables import plain_table, share, short
    from hwsim.models.evaluate import evaluate
    from hwsim.models.zoo import BUILTIN

    for name in _MODELS:
        sim, model, data = prepare(Request(name))
        wide = evaluate(sim, data, model, len(data))
        table = plain_table("accumulator", "saturating\ntop-1", "\noverflows", "wrapping\ntop-1", "\noverflows")
        with progress(name, len(_WIDTHS)) as advance:
            for bits in _WIDTHS:
                cells = []
                for overflow in ("saturate", "wrap"):
                    narrow = sim.on({"accumulator.bits": bits, "accumulator.overflow": overflow})
                    outcome = evaluate(narrow, data, batch_size=len(data))
                    cells += [share(outcome.simulated.top1), short(outcome.report.overflows)]
                table.add_row(f"{bits} bits", *cells)
                advance(1)
        assert wide.float_model is not None
        layers = wide.report.layers
        summary = (
            f"Float top-1 on {len(data)} held-out digits: {share(wide.float_model.top1)}.\n"
            f"On the int8 array they need {max(layer.observed_bits or 0 for layer in layers)} accumulator bits; "
            f"{max(layer.proven_bits or 0 for layer in layers)} are proven safe for any input.\n"
        )
        show(Group(Text(f"\n{name}: {BUILTIN[name].description}", "bold"), Text(summary), table))
    print("\nSee each layer with: hwsim run digits-resnet --set accumulator.bits=18")
