"""The flags that several commands share, each declared once."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli.terminal import keeping_stdout_for_json
from hwsim.errors import OperandError

if TYPE_CHECKING:
    from hwsim.spec import Spec

MODEL_HELP = (
    "A built-in name (digits-resnet, digits-vit, digits-bnn), a Hugging Face id or folder, file.py:function, "
    "a .pt2 or .onnx file, or a saved program. "
    "file.py:function runs code: use only a file that you trust."
)
_SIZE_HELP = "An image's edge with --preprocess imagenet, unit or raw (224 unless given), or a detector's shortest."
_DATA_HELP = (
    "A folder of images or audio, a .npy or .npz file, text in a .tsv, .csv, .xlsx, .jsonl or .txt file, "
    "or FILE.py:FUNCTION that returns a Dataset or a DataLoader."
)
_METHOD_HELP = (
    "smoothquant, gptq, adaround, qdrop, bias_correction, prune, accumulator_aware or a plug-in's own. "
    "Repeatable; they apply in order."
)
_PREPROCESS_HELP = (
    "How images become inputs: imagenet, unit (0 to 1), raw (0 to 255), a YAML file of settings "
    "or a preprocessor_config.json. Needed unless the model says."
)
_MOST_SAMPLES = 1 << 20

Command = Callable[..., None]
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one key of the spec, as in accumulator.bits=16. Repeatable."
    ),
]
Methods = Annotated[list[str] | None, typer.Option("--method", metavar="NAME[:KEY=VALUE,...]", help=_METHOD_HELP)]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="Samples in one call.")]
Score = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE.py:FUNCTION",
        help="The score, if not the task's usual one: top1, top5, auc, accuracy, f1, miou, map, wer, rouge, bleu, "
        "perplexity, agreement, cosine, sqnr, r2, or your function of a batch's outputs and targets.",
    ),
]
NewTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most tokens to write: 128 for a sample, or 32 for --prompt.")
]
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
StoreFolder = Annotated[
    str | None,
    typer.Option(metavar="STORE", help="A folder that keeps the work as it is finished, and resumes from it."),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler, which you must trust.")
]
Energy = Annotated[str | None, typer.Option(metavar="FILE", help="A YAML or CSV table of energies and areas.")]
Liberty = Annotated[str | None, typer.Option(metavar="FILE", help="A cell library, which gives a Verilog PE its area.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist. Inputs are never replaced.")]
Tensor = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="accumulators, outputs or adc_codes; all that have a dump unless given."),
]


def _for_json(context: typer.Context, as_json: bool) -> bool:
    """What a user's model or plug-in prints must not end up inside the document."""
    if as_json:
        context.with_resource(keeping_stdout_for_json())
    return as_json


Json = Annotated[bool, typer.Option("--json", callback=_for_json, is_eager=True, help="Print one JSON document.")]


def _checked_report(path: str | None) -> str | None:
    """A slip in the name must not cost an hour's results."""
    if path is not None:
        from hwsim.explore.reports import check_report

        check_report(path)
    return path


ReportFile = Annotated[
    str | None,
    typer.Option(
        "--report",
        metavar="FILE",
        callback=_checked_report,
        help="Write a page with tables and plots (.html), or the plots alone (.png, .svg, .pdf).",
    ),
]


def loaded_plugins(invocation: typer.Context) -> list[str]:
    """The plug-in files, including those given before the command's name."""
    paths: list[str] = invocation.meta.setdefault("plugins", [])
    return paths


def _load_plugins(invocation: typer.Context, paths: list[str] | None) -> list[str] | None:
    loaded_plugins(invocation).extend(paths or ())
    for path in paths or ():
        from hwsim.formats import load_plugin, register_format
        from hwsim.spec import load_spec

        if path.lower().endswith((".yaml", ".yml")):
            for fmt in load_spec(path).scope.values():
                register_format(fmt)
        else:
            with redirect_stdout(sys.stderr):
                load_plugin(path)
    return paths


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="FILE",
        callback=_load_plugins,
        help="Run a Python file that defines formats, PEs, multipliers, devices, quantizers or methods, "
        "or read the formats of a YAML file. Repeatable.",
    ),
]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    from hwsim.spec.reading import parse_assignment

    return dict(map(parse_assignment, settings or []))


@dataclass(frozen=True)
class Request:
    """The model, hardware and data that a command line names."""

    model: str = ""
    hw: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    calibration: str | None = None
    calibration_limit: int | None = None
    image_size: int | None = None
    kernels: str = "vector"
    limit: int | None = None
    methods: tuple[str, ...] = ()
    context: int | None = None
    prompt: str | None = None
    preprocess: str | None = None
    save: str | None = None
    prefix: str | None = None
    chat: bool = False

    @property
    def needs_a_model(self) -> bool:
        """Whether it has a flag that means nothing without a model."""
        return bool(self.data or self.calibration or self.preprocess or self.methods)

    def check_spec(self) -> None:
        """Report a mistake before torch has loaded. Without --hw, overrides may be meant for a saved program."""
        from hwsim.spec import load_spec

        load_spec(self.hw or "int8", self.overrides if self.hw else None)

    def check_can_save(self, spec: "Spec") -> None:
        """A program that cannot be saved must not cost its calibration first."""
        if self.save is not None:
            from hwsim.graph.storage import check_holds_no_code

            check_holds_no_code(spec)


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(name: str, kind: Any, metavar: str | None, text: str, *spelt: str, **limits: Any) -> inspect.Parameter:
    option = typer.Option(*spelt or [f"--{name.replace('_', '-')}"], metavar=metavar, help=text, **limits)
    return _parameter(name, Annotated[kind, option], 0 if kind is int else None)


_MODEL_FLAGS = (
    _flag("hw", str | None, "PRESET|FILE", "The accelerator: int8, or a saved program's own, unless given."),
    _parameter("settings", Settings),
    _flag("data", str | None, "PATH", _DATA_HELP),
    _flag("calibration", str | None, "PATH", "Samples to choose scales on, in the same forms."),
    _flag(
        "calibration_limit", int | None, "N", "Calibrate on at most N samples: 512, or 16 windows, unless given.", min=1
    ),
    _flag("preprocess", str | None, "NAME|FILE", _PREPROCESS_HELP),
    _flag("image_size", int | None, "N", _SIZE_HELP, min=1, max=4096),
    _flag("prefix", str | None, "TEXT", "Goes before each text of the data, such as T5's 'summarize:'."),
)
# One for each field of a Reading.
_DUMP_FLAGS = (
    _flag("radix", str | None, "hex|bin|dec", "Where a dump's digits leave it open."),
    _flag("signed", bool | None, None, "Whether a dump's integers have a sign.", "--signed/--unsigned"),
    _flag("bits", int | None, "N", "The width of one number in a dump.", min=1),
    _flag("decimals", str | None, "values|codes", "What whole decimals stand for."),
    _flag("name", str | None, "NAME", "A CSV's column, an archive's array or a VCD's signal."),
    _flag("clock", str | None, "SIGNAL", "Sample a VCD at this clock's rising edges."),
    _flag("valid", str | None, "SIGNAL", "Only while this signal of a VCD is 1."),
    _flag("skip", int, "N", "Drop a dump's first N words.", min=0),
    _flag("lanes", int | None, "N", "The numbers in one word of a dump.", min=1),
    _flag("lane_order", str | None, "lsb|msb", "Where a word's first number lies."),
    _flag("byte_order", str | None, "little|big", "Of a raw dump."),
)
# One for each field of a BenchFiles, but its archive.
_BENCH_FLAGS = (
    _flag("a", str | None, "FILE", "A bench's own left operands."),
    _flag("b", str | None, "FILE", "Its right operands."),
    _flag("c", str | None, "FILE", "Where its accumulators start."),
    _flag("measured", str | None, "FILE", "Its results."),
    _flag("bias", str | None, "FILE", "What its bias registers hold."),
    _flag("scale", str | None, "NUMBER|FILE", "Its results are requantized, with these scales."),
    _flag("zero_point", str | None, "N|FILE", "Of requantized results."),
    _flag("format", str | None, "NAME", "Of requantized results, or of two plain files, such as int24 or fp16."),
    _flag("depth", int | None, "K", "The products in one sum, if lines do not say.", min=1),
)


def _with_flags(
    command: Command, keyword: str, flags: tuple[inspect.Parameter, ...], make: Callable[[dict[str, Any]], Any]
) -> Command:
    """typer sees `flags` in place of the command's `keyword`, which receives what `make` builds from the arguments."""
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        command(**{name: make(given) if name == keyword else given[name] for name in own})

    parameters = [shown for one in own.values() for shown in (flags if one.name == keyword else [one])]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_flags


def with_model_flags(command: Command) -> Command:
    """Fill the keyword `request` from the shared flags, and from the command's own that are named like its fields."""

    def request(given: dict[str, Any]) -> Request:
        named: dict[str, Any] = {one.name: given.get(one.name) for one in fields(Request)}
        named |= {"overrides": overrides(given["settings"]), "methods": tuple(named["methods"] or ())}
        return Request(**{name: value for name, value in named.items() if value is not None})

    return _with_flags(command, "request", _MODEL_FLAGS, request)


def with_dump_flags(command: Command) -> Command:
    """Fill the keyword `reading` from the flags that say how to read a dump."""

    def reading(given: dict[str, Any]) -> Any:
        from hwsim.verify.measurements import Reading

        return Reading(**{flag.name: given[flag.name] for flag in _DUMP_FLAGS})

    return _with_flags(command, "reading", _DUMP_FLAGS, reading)


def with_bench_flags(command: Command) -> Command:
    """Fill the keyword `bench` from the flags that name a bench's own files."""

    def bench(given: dict[str, Any]) -> Any:
        from hwsim.verify.identification import BenchFiles

        return BenchFiles(**{flag.name: given[flag.name] for flag in _BENCH_FLAGS})

    return _with_flags(command, "bench", _BENCH_FLAGS, bench)


def numbers(text: str, flag: str) -> list[int]:
    """Read a list of indices, such as 3,5."""
    parts = [part.strip() for part in text.strip("[]() ").split(",")]
    if not all(part.isdecimal() and len(part) < 16 for part in parts):
        raise OperandError(f"{flag} takes whole numbers from 0, with commas between them, not '{text}'")
    return [int(part) for part in parts]


def span(text: str | None, flag: str) -> slice:
    """Read a range A:B as Python does, or one number."""
    first, colon, end = (part.strip() for part in (text or ":").partition(":"))
    if not all(part.isdecimal() and len(part) < 16 for part in (first, end) if part) or not (first or colon):
        raise OperandError(f"{flag} takes a number, or A:B for A up to but without B, not '{text}'")
    return slice(int(first or 0), (int(end) if end else None) if colon else int(first) + 1)


def sample_numbers(text: str, available: int | None = None) -> list[int]:
    """Read a list such as 0,4:8, and sort it. Without `available`, the text is only checked."""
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
