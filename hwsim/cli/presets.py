"""`hwsim presets`."""

from typing import Annotated

import typer

from hwsim.cli.terminal import Json, Plugins, Settings, overrides, show_file, show_json


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A preset to print, or a spec file to check.")
    ] = None,
    settings: Settings = None,
    every_key: Annotated[bool, typer.Option("--all", help="Print every key, defaults included.")] = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """List the presets, or print one as YAML to start your own from."""
    from hwsim.spec import load_spec, preset_names, preset_text, spec_to_yaml

    if name is None and not settings and not every_key:
        specs = [load_spec(preset) for preset in preset_names()]
        if as_json:
            show_json([{"name": s.name, "description": s.description, "evidence": s.evidence} for s in specs])
        else:
            print("\n".join(f"{s.name:<12}{s.description}\n{'':<12}{s.evidence}" for s in specs))
        return
    spec = load_spec(name or "int8", overrides(settings))
    if as_json:
        show_json(spec.to_dict())
    else:
        is_as_shipped = not every_key and spec.name in preset_names() and spec == load_spec(spec.name)
        show_file(preset_text(spec.name) if is_as_shipped else spec_to_yaml(spec))
