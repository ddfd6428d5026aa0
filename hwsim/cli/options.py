"""Options that several commands take."""

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.errors import OperandError

if TYPE_CHECKING:
    from hwsim.spec import Spec
    from hwsim.verify.measurements import Reading
    from hwsim.verify.vectors import Workload

MODEL_HELP = (
    "A built-in name (digits-resnet, digits-vit, digits-bnn), a Hugging Face id or folder, file.py:function, "
    "a .pt2 or .onnx file, or a saved program. "
    "file.py:function and .pt2 files run code: use only ones that you trust."
)
_DATA_HELP = (
    "An image folder (with labels.csv, class subfolders or no labels), a .npy or .npz file, "
    "or text in a .tsv, .csv, .jsonl or .txt file."
)
_MOST_SAMPLES = 1 << 20

Hardware = Annotated[
    str | None,
    typer.Option("--hw", metavar="PRESET|FILE", help="The accelerator: int8, or a saved program's own, unless given."),
]
Data = Annotated[str | None, typer.Option("--data", metavar="PATH", help=_DATA_HELP)]
Calibration = Annotated[
    str | None, typer.Option("--calibration", metavar="PATH", help="Samples to choose scales on, in the same forms.")
]
CalibrationLimit = Annotated[
    int | None,
    typer.Option(
        "--calibration-limit",
        min=1,
        metavar="N",
        help="Calibrate on at most N samples: 512, or 16 windows, unless given.",
    ),
]
Methods = Annotated[
    list[str] | None,
    typer.Option(
        "--method",
        metavar="NAME[:KEY=VALUE,...]",
        help="smoothquant, gptq, adaround, qdrop, bias_correction, prune, accumulator_aware or a plug-in's own. "
        "Repeatable; they apply in order.",
    ),
]
ImageSize = Annotated[
    int,
    typer.Option(
        "--image-size", min=1, max=4096, metavar="N", help="For a model that does not say how to preprocess images."
    ),
]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="Samples in one call.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="One for each core unless given.")]
Limit = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Run only the first N samples, or windows of a text.")
]
Window = Annotated[
    int | None, typer.Option(min=2, metavar="N", help="Tokens in a language model's window: 512 unless given.")
]
Save = Annotated[str | None, typer.Option("--save", metavar="FILE", help="Save the compiled program.")]
Layers = Annotated[
    list[str] | None,
    typer.Option("--layer", metavar="PATTERN", help="A layer's name, or a glob. Repeatable; all unless given."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace what an earlier run wrote.")]


def _dump_option(flag: str, metavar: str | None, text: str, **limits: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, **limits)


Tensor = Annotated[
    str | None, _dump_option("--tensor", "NAME", "accumulators, outputs or adc_codes; the first two unless given.")
]
Radix = Annotated[str | None, _dump_option("--radix", "hex|bin|dec", "Where a dump's digits leave it open.")]
Signed = Annotated[bool | None, _dump_option("--signed/--unsigned", None, "Whether a dump's integers have a sign.")]
Bits = Annotated[int | None, _dump_option("--bits", "N", "The width of one number in a dump.", min=1)]
Decimals = Annotated[str | None, _dump_option("--decimals", "values|codes", "What whole decimals stand for.")]
Name = Annotated[str | None, _dump_option("--name", "NAME", "A CSV's column, an archive's array or a VCD's signal.")]
Clock = Annotated[str | None, _dump_option("--clock", "SIGNAL", "Sample a VCD at this clock's rising edges.")]
Valid = Annotated[str | None, _dump_option("--valid", "SIGNAL", "Only while this signal of a VCD is 1.")]
Skip = Annotated[int, _dump_option("--skip", "N", "Drop a dump's first N words.", min=0)]
Lanes = Annotated[int | None, _dump_option("--lanes", "N", "The numbers in one word of a dump.", min=1)]
LaneOrder = Annotated[str | None, _dump_option("--lane-order", "lsb|msb", "Where a word's first number lies.")]
ByteOrder = Annotated[str | None, _dump_option("--byte-order", "little|big", "Of a raw dump.")]


def check_outputs(outputs: dict[str, str | None], *inputs: str | None) -> None:
    """By flag. None may replace an input, or another one."""
    taken = {os.path.realpath(path): "an input" for path in inputs if path is not None and os.path.exists(path)}
    for flag, path in outputs.items():
        if path is not None and (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise OperandError(f"{flag} {path} would replace {other}{' file' * other.startswith('-')}; name another")


def reading_of(arguments: dict[str, Any]) -> "Reading":
    """From a command's own arguments, which have the names of its fields."""
    from hwsim.verify.measurements import Reading

    return Reading(**{field.name: arguments[field.name] for field in dataclasses.fields(Reading)})


def respecified(exported: "Spec", hw: str | None, changes: dict[str, Any], layer: "Workload | None" = None) -> "Spec":
    """Other hardware for an export's bits, with its rules for one of the export's layers."""
    from hwsim.spec import load_spec

    spec = load_spec(hw or exported, changes)
    if layer is not None and layer.geometry is not None:
        is_batched = layer.sizes.g > 1 or layer.geometry.groups > 1
        spec = spec.for_layer(layer.name, "conv" if layer.is_grouped else "matmul" if is_batched else "linear")
        if layer.is_grouped and spec.convolution != exported.convolution:
            raise OperandError("the export's convolutions lie in another order along k; trace the model instead")
    for side in ("inputs", "weights"):
        was, now = (getattr(x, side) for x in (exported, spec))
        if (was.number_format.bits, was.block_size) != (now.number_format.bits, now.block_size):
            raise OperandError(f"the export's {side} are {was.format}, which {side}.format: {now.format} cannot take")
    if spec.is_integer != exported.is_integer:
        raise OperandError(
            f"the export is for {'an integer' if exported.is_integer else 'a float'} datapath, and this is not one"
        )
    return spec


def numbers(text: str, flag: str) -> list[int]:
    """Such as 3,5."""
    parts = [part.strip() for part in text.strip("[]() ").split(",")]
    if not all(part.isdecimal() and len(part) < 16 for part in parts):
        raise OperandError(f"{flag} takes whole numbers from 0, with commas between them, not '{text}'")
    return [int(part) for part in parts]


def span(text: str | None, flag: str) -> slice:
    """A:B as in Python, or one number."""
    first, colon, end = (part.strip() for part in (text or ":").partition(":"))
    if not all(part.isdecimal() and len(part) < 16 for part in (first, end) if part) or not (first or colon):
        raise OperandError(f"{flag} takes a number, or A:B for A up to but without B, not '{text}'")
    return slice(int(first or 0), (int(end) if end else None) if colon else int(first) + 1)


def sample_numbers(text: str, available: int | None = None) -> list[int]:
    """Such as 0,4:8, in ascending order. Without a count of those available, open ends are left open."""
    chosen: set[int] = set()
    for part in text.split(","):
        asked = span(part or "nothing", "--samples")
        end = (available or asked.start + 1) if asked.stop is None else asked.stop
        if available is not None and max(end, asked.start + 1) > available:
            raise OperandError(f"--samples {part.strip()}: the data has {available:,} samples, numbered from 0")
        if not 0 < end - asked.start <= _MOST_SAMPLES:
            raise OperandError(f"--samples {part.strip()} must take from 1 to {_MOST_SAMPLES:,} samples")
        chosen.update(range(asked.start, end))
    return sorted(chosen)
