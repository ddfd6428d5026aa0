"""Options that several commands take."""

from typing import Annotated

import typer

from hwsim.errors import OperandError

MODEL_HELP = (
    "A built-in name (digits-resnet, digits-vit, digits-bnn), a Hugging Face id or folder, file.py:function, "
    "a .pt2 or .onnx file, or a saved program. "
    "file.py:function runs code: use only a file that you trust."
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
    int | None,
    typer.Option(
        "--image-size", min=1, max=4096, metavar="N", help="With --preprocess imagenet, unit or raw: 224 unless given."
    ),
]
Preprocessing = Annotated[
    str | None,
    typer.Option(
        "--preprocess",
        metavar="NAME|FILE",
        help="How images become inputs: imagenet, unit (0 to 1), raw (0 to 255), a YAML file of settings "
        "or a preprocessor_config.json. Needed unless the model says.",
    ),
]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="Samples in one call.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="One for each core unless given.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only N samples, or windows of a text.")]
Window = Annotated[
    int | None, typer.Option(min=2, metavar="N", help="Tokens in a language model's window: 512 unless given.")
]
Save = Annotated[str | None, typer.Option("--save", metavar="FILE", help="Save the compiled program.")]
Layers = Annotated[
    list[str] | None,
    typer.Option("--layer", metavar="PATTERN", help="A layer's name, or a glob. Repeatable; all unless given."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist. Inputs are never replaced.")]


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
