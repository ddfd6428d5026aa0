"""A model as a float network, with its calibration data. Any number of programs can be made from one."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, HwsimError, ModelError, first_line
from hwsim.frontend.axes import NO_BATCH_NOTE, batch_axes, with_least_lengths
from hwsim.frontend.calibration import Distribution, Ranges
from hwsim.frontend.calls import Call, Signature, by_name, flatten_call, is_tensor
from hwsim.frontend.causal import Decoder, absorb_marks, as_decoder, facts_of, is_causal
from hwsim.frontend.export import export, in_exported_batch
from hwsim.frontend.folding import simplify
from hwsim.frontend.importers import as_module, with_own_quantizers
from hwsim.frontend.importers.sources import NoSourceError, is_onnx, run_by_its_framework, run_by_torch
from hwsim.frontend.isolation import isolated
from hwsim.frontend.modules import prepared
from hwsim.frontend.naming import Names
from hwsim.frontend.network import Network
from hwsim.frontend.operators import shape_of
from hwsim.frontend.self_check import SelfCheck
from hwsim.frontend.state import preserved
from hwsim.frontend.support import check_codes_are_known, check_supported
from hwsim.frontend.windows import windows
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.probes import MOST_BATCHES
from hwsim.graph.program import Axis, Input, Program, Ref, map_leaves, refs
from hwsim.spec import Spec

# Calibration holds all of a batch's activations in float32.
CALIBRATION_BATCH = 8
_TRIAL_TOKENS = 3


class Capture:
    @isolated()
    def __init__(self, model: Any, calibration: Iterable[Any] | None = None, example: Any = None) -> None:
        source, stated = as_module(model)
        signature = Signature.of(source)
        calls = iter(()) if calibration is None else signature.calibration_calls(calibration)
        first = next(calls, None)
        if first is None and calibration is not None:
            raise DataError("the calibration data is empty")
        example = stated if example is None and first is None else example
        call = first if example is None else signature.example_call(example)
        if call is None:
            raise DataError("the model needs sample inputs: pass calibration=batches, or example=x if it is quantized")
        with preserved(source):
            imported = with_own_quantizers(source, call)
        with prepared(imported) as module:
            call = in_exported_batch(module, call)
            data: Iterator[Call] = iter([call]) if first is None else chain([first], calls)
            with preserved(module):
                found = as_decoder(module, call)
            if found is not None:
                data = windows(data, found[1]["context"])
                if (window := next(data, None)) is None:
                    raise DataError("the calibration data is empty: its attention_mask hides every token")
                data = chain([window], data)
                network, interface = _captured_decoder(*found, window)
            else:
                network = _network(module, call)
                original = source if imported is not source or is_onnx(source) else None
                interface = _interface(module, signature, call, network, original)
                if is_causal(module):
                    interface = replace(interface, metadata=facts_of(module))

        self.network, self.interface, self.has_data = network, interface, first is not None
        arrays = (flatten_call(interface, each) for each in data)
        self._unread = _calibration_batches(network, interface.inputs, arrays)
        self._kept = list(islice(self._unread, MOST_BATCHES))
        self._seen: dict[Node, Distribution] = {}

    @property
    def samples(self) -> int:
        """The batch size of the example."""
        pairs = zip(self.network.inputs, self.interface.inputs, strict=True)
        return next((shape_of(node)[0] for node, x in pairs if x.is_batched), 1)

    @property
    def first_batches(self) -> list[list[Array]]:
        """Of the calibration data, or else the example."""
        return self._kept[:MOST_BATCHES]

    def keep_batches(self) -> list[list[Array]]:
        """Hold the calibration data in memory. Otherwise it can be read only once."""
        self._kept += self._unread
        return self._kept

    def ranges(self, watched: set[Node]) -> Ranges | None:
        return Ranges(self.network, watched, chain(self._kept, self._unread), self._seen) if self.has_data else None

    def copy(self) -> "Capture":
        """One whose network can be changed without changing this one."""
        self.keep_batches()
        twin = copy(self)
        twin.network, new = self.network.copy()
        twin._seen = {new[node]: seen for node, seen in self._seen.items()}
        return twin

    def forget_ranges(self) -> None:
        """After the network has changed."""
        self._seen.clear()


def _network(module: torch.nn.Module, call: Call) -> Network:
    with preserved(module):
        program, odd_lengths = export(module, call)
    network = Network.of(program)
    network.odd_lengths = odd_lengths
    check_codes_are_known(network)
    absorb_marks(network.graph)
    simplify(network)
    check_supported(network)
    return network


def _captured_decoder(decoder: Decoder, facts: dict[str, Any], window: Call) -> tuple[Network, Program]:
    (ids,) = window.args
    # torch takes an axis of length 1 to be fixed.
    ids = ids.repeat(1, 2) if ids.shape[1] == 1 else ids
    network = _network(decoder, Call((ids,), {}))
    # The interface is found by trial runs, for which a few tokens do.
    interface = _interface(decoder, Signature.of(decoder), Call((ids[:, :_TRIAL_TOKENS],), {}), network)
    (spec,), context = interface.inputs, facts["context"]
    length = spec.shape[1]
    if not spec.is_batched or not isinstance(length, Axis) or length.least > 1:
        raise ModelError("the model does not export for any number of tokens; set use_cache=False in its config")
    context = min(filter(None, [context, length.most]), default=None)
    spec = replace(spec, shape=(spec.shape[0], replace(length, most=context)))
    return network, replace(interface, inputs=(spec,), metadata=facts | {"context": context})


def _interface(
    module: torch.nn.Module, signature: Signature, call: Call, network: Network, original: torch.nn.Module | None = None
) -> Program:
    """A program with its inputs and the form of its result, but no nodes yet. `original` is what was imported."""
    positional, numbers = signature.positional_names(len(call.args)), count()
    parameters = map_leaves(lambda x: Ref(next(numbers)) if is_tensor(x) else x, by_name(positional, call))
    required = tuple(name for name, value in parameters.items() if not signature.is_default(name, value))
    no_axes = (None,) * len(network.outputs)
    program = Program(Spec(), (), (), (), no_axes, parameters, positional, required, network.structure())
    arrays = [leaf.numpy() for leaf in pytree.tree_leaves(call) if is_tensor(leaf)]
    axes = batch_axes(network, arrays)
    batched, output_axes = axes or ([False] * len(arrays), no_axes)
    inputs = network.input_specs([name for name, tree in parameters.items() for _ in refs(tree)], batched)
    with run_by_torch(module, call, network.changes_parameters) as source:
        inputs = with_least_lengths(inputs, network, arrays, source)
    program = replace(program, inputs=inputs, output_axes=output_axes, notes=() if axes else (NO_BATCH_NOTE,))
    return _checked(program, module, call, network, original)


def _checked(
    interface: Program, module: torch.nn.Module, call: Call, network: Network, original: torch.nn.Module | None
) -> Program:
    """Where the original cannot run, the imported module stands in, and a note says that the import is unchecked."""
    arrays = [x.numpy() for x in pytree.tree_leaves(call) if is_tensor(x)]
    if original is not None:
        try:
            with run_by_its_framework(original, call) as source:
                SelfCheck(source, network, interface, arrays).run()
            return interface
        except NoSourceError as error:
            note = f"the imported graph was not compared with its source, since {error}"
            interface = replace(interface, notes=(*interface.notes, note))
    try:
        with run_by_torch(module, call, network.changes_parameters) as source:
            SelfCheck(source, network, interface, arrays).run()
    except NoSourceError as error:
        raise ModelError(f"the captured graph cannot be checked, since {error}") from error
    return interface


def _calibration_batches(
    network: Network, inputs: Sequence[Input], batches: Iterable[list[Array]]
) -> Iterator[list[Array]]:
    for number, arrays in enumerate(batches):
        try:
            checked = checked_inputs(inputs, arrays)
        except HwsimError as error:
            layer = next(iter(Names(network).layers.values()), None)
            reaches = f", on its way to layer {layer}" if layer and isinstance(error, DataError) else ""
            raise DataError(f"calibration batch {number}: {first_line(error)}{reaches}") from error
        yield from (batch for _, batch in split(inputs, checked, CALIBRATION_BATCH))
