"""An exported operation, as a programmed unit and its vectors again."""

from hwsim.arith.arrays import Array
from hwsim.verify.exports.folders import Folder, grid_of
from hwsim.verify.exports.layout import reordered
from hwsim.verify.exports.manifest import UnitEntry
from hwsim.verify.exports.unit_settings import restored
from hwsim.verify.vectors.operations import Operation, Origin
from hwsim.verify.vectors.signals import UNIT_OPERANDS

ROW_AXES = "mn"


class UnitCase(Folder[UnitEntry]):
    """A softmax, a norm, an activation function or a product of two tensors."""

    @property
    def origin(self) -> Origin | None:
        return None if self.entry.origin is None else Origin(**vars(self.entry.origin))

    def as_rows(self, tensor: str, in_file: Array) -> Array:
        return reordered(in_file, "".join(self.entry.tensors[tensor].axes), ROW_AXES)

    def operation(self) -> Operation:
        entry = self.entry
        names = *UNIT_OPERANDS[: len(entry.sources)], "outputs"
        *operands, outputs = (self.as_rows(name, self.in_file_order(name)) for name in names)
        with self._trusting_the_manifest():
            operation = Operation(
                self.name,
                restored(entry.settings, self.in_file_order),
                tuple(map(grid_of, entry.sources)),
                grid_of(entry.output_stage),
                tuple(operands),
                outputs,
                self.origin,
                entry.samples,
                entry.purpose,
            )
            if self.manifest.checksum is None:  # Then only running the unit shows that its constants are usable.
                operation.computed()
        return operation
