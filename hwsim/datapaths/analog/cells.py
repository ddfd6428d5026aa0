"""Programming weights into cells, in numpy. `hwsim.reference.cells` is the definition."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.datapaths.analog.devices import device_named
from hwsim.datapaths.analog.placement import Placement, Site, normal_at, top_bits
from hwsim.errors import HwsimError, SpecError
from hwsim.spec import Spec
from hwsim.spec.arrays import array_of
from hwsim.usercode import described_failure

_PIECE = 1 << 19


def conductances(placement: Placement, digits: Array, site: Site) -> tuple[Array, Array]:
    """Return the digits' conductances in µS, as programmed and at `cells.time`. A last axis has a column's cells."""
    spec, count = placement.spec, placement.spec.slicing.cells_per_column
    cells, signed = spec.cells, np.stack([digits, -digits][:count], -1).astype(np.float32)
    shares = signed / _full_scales(spec, signed.ndim).astype(np.float32)
    target = cells.g_min + np.maximum(shares, 0) * (cells.g_max - cells.g_min)
    if not spec.has_cell_effects:
        return target, target
    line = site.column[..., None] * count + np.arange(count)
    within = site.row[..., None] * (spec.array.cols * count) + line
    in_macro, in_tile = (
        x[..., None] * (spec.array.rows * spec.array.cols * count) + within for x in (site.macro, site.tile)
    )
    device, target.flags.writeable = device_named(cells.model), False

    unclipped = target

    def after(before: Array, effect: str, *arguments: Array, stream: tuple[int | str, ...] = ()) -> Array:
        """Errors add up first, so that a cell near 0 is not clipped twice."""
        nonlocal unclipped
        if not (amount := getattr(cells, effect)):
            return before

        def normal(name: str) -> Array:
            return np.broadcast_to(normal_at(placement.programming_key(effect, name, *stream), in_tile), target.shape)

        added = _checked(
            partial(getattr(device, effect), cells, *arguments, normal), target.shape, f"{cells.model}.{effect}"
        )
        unclipped = unclipped + np.float32(amount) * added
        found = np.maximum(unclipped, 0)
        found.flags.writeable = False
        return np.asarray(found)

    programmed = after(target, "programming_error", target)
    drifted = after(programmed, "drift", target, programmed)
    read = after(drifted, "flicker_noise", programmed, drifted, stream=(spec.read_seed, repr(cells.time)))

    factor: Array | float = 1.0
    if cells.mismatch:
        factor = np.maximum(1 + cells.mismatch * normal_at(placement.silicon_key("mismatch"), in_macro), 0)
    forced = _forced(placement, site, line, in_macro)
    first, now = (
        g * factor if forced is None else np.where(np.isnan(forced), g * factor, forced) for g in (programmed, read)
    )
    return first, now


def _full_scales(spec: Spec, ndim: int) -> Array:
    """Each slice fills the range of conductances, or a sign bit would drown in its cell's errors."""
    return np.reshape(spec.slicing.weights.full_scales, (-1,) + (1,) * (ndim - 1))


def _reference(spec: Spec) -> float:
    """A lone cell is read against this conductance: `g_min`, after the drift of the median cell."""
    cells, target = spec.cells, np.full(1, spec.cells.g_min, np.float32)
    if not cells.drift:
        return target.item()
    call = partial(device_named(cells.model).drift, cells, target, target, lambda _: np.zeros(1, np.float32))
    return float(np.maximum(target + np.float32(cells.drift) * _checked(call, (1,), f"{cells.model}.drift"), 0).item())


def _checked(call: Callable[[], Array | float], shape: tuple[int, ...], what: str) -> Array:
    try:
        with np.errstate(all="ignore"):
            added = np.broadcast_to(np.asarray(call(), np.float32), shape)
    except HwsimError:
        raise
    except Exception as error:
        raise SpecError(f"the device's {what} failed: {described_failure(error)}") from error
    if not np.isfinite(added.sum(dtype=np.float64)):
        raise SpecError(f"the device's {locate(~np.isfinite(added), added, what)}, which is no conductance")
    return added


def _forced(placement: Placement, site: Site, line: Array, in_macro: Array) -> Array | None:
    """Return the conductances of stuck and measured cells, and NaN for the cells that can be programmed."""
    cells, forced = placement.spec.cells, None

    def put(where: Array, g: Array | float) -> Array:
        return np.where(where, g, np.nan if forced is None else forced).astype(np.float32)

    def mapped(setting: float | str) -> Array:
        table = array_of(setting)
        return np.asarray(table[(site.macro[..., None],) * (table.ndim - 2) + (site.row[..., None], line)])

    if cells.stuck_low or cells.stuck_high:
        # One draw, taken from either end, so that neither share moves the other's cells.
        drawn = top_bits(placement.silicon_key("stuck"), in_macro).view(np.uint32) / 2**32
        forced = put(drawn < cells.stuck_low, cells.g_min)
        forced = put(drawn >= 1 - cells.stuck_high, cells.g_max)
    if cells.faults is not None:
        faults = mapped(cells.faults)
        forced = put(faults != 0, np.where(faults < 0, cells.g_min, cells.g_max))
    if cells.conductances is not None:
        measured = mapped(cells.conductances)
        forced = put(~np.isnan(measured), measured)
    return forced


def in_fixed_point(spec: Spec, g: Array, reference: float) -> Array:
    """Return the digit that a column's cells stand for."""
    cells, slicing = spec.cells, spec.slicing
    net = g[..., 0].astype(np.float64) - (g[..., 1] if g.shape[-1] == 2 else reference)
    scaled = np.rint(net * ((_full_scales(spec, net.ndim) << slicing.fraction_bits) / (cells.g_max - cells.g_min)))
    return np.asarray(np.clip(scaled, -slicing.cell_limit, slicing.cell_limit), np.int16)


def program(placement: Placement, b: Array, slots: Array, groups: Array) -> tuple[Array, Array]:
    """Program (G, K, N) weights. Return their cells as (slices, G, K, N), and each tile's drift compensation.

    That factor is Σ|cell| as programmed over Σ|cell| at `cells.time`. `groups` has each product's place in the layer.
    """
    spec, slicing = placement.spec, placement.spec.slicing
    tiles, slices = placement.tiles_per_group, len(slicing.weights.digits)
    cells, sizes = np.empty((slices, *b.shape), np.int16), np.zeros((2, len(b) * tiles))
    step, outputs = max(_PIECE // max(b[:, :1].size * slices, 1), 1), np.arange(b.shape[2])
    for rows in (slice(first, first + step) for first in range(0, b.shape[1], step)):
        digits = slicing.weights.of(b[:, rows])
        if not spec.has_cell_effects:
            cells[:, :, rows] = digits << slicing.fraction_bits
            continue
        site = placement.site(groups[:, None, None], slots[rows, None], outputs, np.arange(slices)[:, None, None, None])
        first, now = conductances(placement, digits, site)
        cells[:, :, rows] = in_fixed_point(spec, now, _reference(spec) if slicing.cells_per_column == 1 else 0)
        if spec.cells.compensate_drift:
            owners = (site.tile % tiles + tiles * np.arange(len(b))[:, None, None]).ravel()
            for total, x in zip(sizes, (in_fixed_point(spec, first, spec.cells.g_min), cells[:, :, rows]), strict=True):
                total += np.bincount(owners, np.abs(x).sum(0).ravel(), len(total))
    return cells, np.where(sizes.all(0), sizes[0] / np.maximum(sizes[1], 1), 1).reshape(len(b), tiles)
