"""The array's size and dataflow, and the order in which a convolution goes through it."""

from hwsim.arith.modes import Choice
from hwsim.spec.analog import Compute
from hwsim.spec.base import Count, Named, Section


class Dataflow(Choice):
    WEIGHT_STATIONARY = "ws"
    OUTPUT_STATIONARY = "os"
    INPUT_STATIONARY = "is"


class Timing(Choice):
    SYSTOLIC = "systolic"
    BROADCAST = "broadcast"
    UNMODELLED = "unmodelled"


class Order(Choice):
    """Kernel row (h), kernel column (w) and channel (c), outermost first."""

    HWC = "hwc"
    WHC = "whc"
    HCW = "hcw"
    WCH = "wch"
    CHW = "chw"
    CWH = "cwh"


class PeArray(Section):
    rows: Count = 16
    cols: Count = 16
    dataflow: Named[Dataflow] = Dataflow.WEIGHT_STATIONARY
    timing: Named[Timing] = Timing.SYSTOLIC
    compute: Named[Compute] = Compute.DIGITAL


class Convolution(Section):
    order: Named[Order] = Order.HWC
    channel_block: Count | None = None
