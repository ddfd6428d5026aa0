"""The sections of a spec that describe an analog macro, and the registry of cell models. See docs/analog.md."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Choice
from hwsim.errors import SpecError, suggest
from hwsim.formats.base import NAME
from hwsim.io.spelling import as_whole
from hwsim.spec.arrays import NumberOrArray, array_of
from hwsim.spec.base import Count, Named, Section, Whole, between

IDEAL: Literal["ideal"] = "ideal"
MAX_ADC_BITS = 22
_MOST = 1e9
BUILT_IN_DEVICES = ("linear", "pcm", "rram", "table")
"""`hwsim.datapaths.analog.devices` has their models."""
Normal = Callable[[str], Array]
"""It gives a standard normal number for each cell, from the stream of this name: the same ones on every call."""


class Device:
    """How a cell misses its target conductance, in µS. Each method gives what the effect adds.

    hwsim calls one only if its switch is on, multiplies the outcome by that switch, and clips conductances at 0.
    `cells` has `g_min`, `g_max` and `time`.
    """

    name = ""

    def programming_error(self, cells: "Cells", target: Array, normal: Normal) -> Array | float:
        return 0.0

    def drift(self, cells: "Cells", target: Array, programmed: Array, normal: Normal) -> Array | float:
        return 0.0

    def flicker_noise(self, cells: "Cells", programmed: Array, drifted: Array, normal: Normal) -> Array | float:
        return 0.0


D = TypeVar("D", bound=Device | type[Device])
_registered: dict[str, Device] = {}


def register_device(device: D) -> D:
    """Make a `Device`, or its class, known to `cells.model`. A later one of the same name replaces it."""
    model = device() if isinstance(device, type) and issubclass(device, Device) else device
    if not isinstance(model, Device) or not NAME.fullmatch(key := str(model.name).lower()):
        raise SpecError("register_device takes a hwsim.Device that has a plain `name`")
    if key in BUILT_IN_DEVICES:
        raise SpecError(f"the name '{key}' already belongs to a built-in device; choose another")
    _registered[key] = model
    return device


def registered_devices() -> dict[str, Device]:
    return dict(_registered)


def known_device(name: object) -> str:
    if isinstance(name, Device):
        return str(register_device(name).name).lower()
    key, known = str(name).strip().lower(), (*BUILT_IN_DEVICES, *_registered)
    if key not in known:
        raise ValueError(f"unknown device '{name}'; {suggest(key, known)}, or load it with --plugin")
    return key


class Compute(Choice):
    DIGITAL = "digital"
    ANALOG = "analog"


class WeightMapping(Choice):
    DIFFERENTIAL = "differential"
    OFFSET = "offset"
    TWOS_COMPLEMENT = "twos_complement"
    XNOR = "xnor"


class SignedInputs(Choice):
    BIPOLAR = "bipolar"
    TWOS_COMPLEMENT = "twos_complement"


class AdcRange(Choice):
    FULL = "full"
    CALIBRATED = "calibrated"
    FIXED = "fixed"


def _adc_bits(given: Any) -> Any:
    if str(given).strip().lower() == IDEAL:
        return IDEAL
    if not isinstance(bits := as_whole(str(given)), int) or not 1 <= bits <= MAX_ADC_BITS:
        raise ValueError(f"must be from 1 to {MAX_ADC_BITS}, or ideal, not {given}")
    return bits


def _within(low: float, high: float = _MOST, allows_nan: bool = False) -> AfterValidator:
    def check(value: Any) -> Any:
        x = array_of(value)
        if (bad := ~((x >= low) & (x <= high)) & ~(allows_nan & np.isnan(x))).any():
            what = "cannot be negative" if low == 0 > x[bad].flat[0] else f"must be from {low:g} to {high:g}"
            raise ValueError(f"{what}, and {x[bad].flat[0]:g} is given")
        return value

    return AfterValidator(check)


Amount = Annotated[float, _within(0)]
Factor = Annotated[float, _within(0, 100)]
Share = Annotated[float, _within(0, 1)]
Values = Annotated[NumberOrArray, _within(-_MOST)]
Amounts = Annotated[NumberOrArray, _within(0)]
DigitBits = Annotated[Whole, between(1, 14)]


class Macro(Section):
    """How a macro holds weights and takes inputs. Its size is `array.rows` by `array.cols`."""

    count: Count | None = None
    active_rows: Count | None = None
    mapping: Named[WeightMapping] = WeightMapping.DIFFERENTIAL
    cell_bits: DigitBits | None = None
    dac_bits: DigitBits | None = None
    signed_inputs: Named[SignedInputs] = SignedInputs.BIPOLAR
    wire_resistance: Amount = 0.0
    effects: bool = True


class Cells(Section):
    """Conductances are in µS, and times in seconds."""

    model: Annotated[str, BeforeValidator(known_device)] = "linear"
    g_min: Amount = 0.0
    g_max: Annotated[float, _within(1e-6)] = 25.0
    programming_error: Factor = 0.0
    mismatch: Share = 0.0
    stuck_low: Share = 0.0
    stuck_high: Share = 0.0
    time: Annotated[float, _within(0, 1e12)] = 0.0
    drift: Factor = 0.0
    flicker_noise: Factor = 0.0
    compensate_drift: bool = False
    faults: Annotated[NumberOrArray, _within(-1, 1)] | None = None
    conductances: Annotated[NumberOrArray, _within(0, allows_nan=True)] | None = None
    table_levels: Amounts | None = None
    table_times: Amounts | None = None
    table_shifts: Values | None = None
    table_spreads: Amounts | None = None


class Columns(Section):
    """Each array has a number for each column, or a row of them for each macro. Amounts are in units of the sum."""

    gain: Annotated[NumberOrArray, _within(-100, 100)] = 1.0
    offset: Values = 0.0
    bow: Values = 0.0
    bend: Values = 0.0
    gain_spread: Share = 0.0
    offset_spread: Amount = 0.0
    inl_spread: Amount = 0.0


class Reads(Section):
    noise: Amounts = 0.0
    adc_noise: Amount = 0.0
    cell_noise: Share = 0.0


class Adc(Section):
    bits: Annotated[int | Literal["ideal"], PlainValidator(_adc_bits), PlainSerializer(lambda x: x)] = 8
    levels: Annotated[Whole, between(2, 1 << MAX_ADC_BITS)] | None = None
    range: Named[AdcRange] = AdcRange.FULL
    low: Values | None = None
    high: Values | None = None
    thresholds: Values | None = None
    values: Values | None = None
    table: Annotated[NumberOrArray, _within(0, 1)] | None = None
    table_sums: Values | None = None
    measured: Values | None = None

    @property
    def level_count(self) -> int | None:
        """The number of ADC levels, or None for an ideal ADC."""
        if self.thresholds is not None:
            return array_of(self.thresholds).size + 1
        return self.levels or (None if self.bits == IDEAL else 1 << self.bits)


SECTIONS = ("macro", "cells", "columns", "reads", "adc")
ARRAY_KEYS = (
    *("cells.faults", "cells.conductances"),
    *(f"cells.table_{name}" for name in ("levels", "times", "shifts", "spreads")),
    *(f"columns.{name}" for name in ("gain", "offset", "bow", "bend")),
    "reads.noise",
    *(f"adc.{name}" for name in ("low", "high", "thresholds", "values", "table", "table_sums", "measured")),
)
