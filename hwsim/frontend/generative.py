"""Capturing a transformers model that generates: with a cache where one can be made, and else without."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.causal import Probe, facts_of, is_causal, wants_cache, windows
from hwsim.frontend.decoder import Decoder, Way
from hwsim.frontend.decoding import fitted_inputs
from hwsim.frontend.encoder_decoder import generation_facts, has_encoder, rows_of, teacher_forced
from hwsim.frontend.generation_config import unsupported
from hwsim.frontend.network import Network
from hwsim.frontend.roles import CACHED, Role, role_of
from hwsim.graph.cache import DECODER_IDS
from hwsim.graph.program import Axis, Program

_TRIAL_TOKENS = 3
_NO_CACHE_NOTE = "no cache can be made for this model, so each step of generation runs the whole text again"
_POSITIONS = {Role.CACHED_TOKENS, Role.POSITIONS, Role.KEY_POSITIONS}


@dataclass
class GenerativeCapture:
    """`network_of` exports a module for a call, and `interface_of` finds its inputs by trial runs."""

    model: Any
    positional: tuple[str, ...]
    network_of: Callable[[Decoder, ModelCall], Network]
    interface_of: Callable[[Decoder, ModelCall, Network], Program]

    def run(
        self, example: ModelCall, data: Iterator[ModelCall]
    ) -> tuple[tuple[Network, Program] | None, dict[str, Any], Iterator[ModelCall]]:
        """The capture, the facts of generation, and the calibration calls. None to capture it like any network."""
        model, with_cache = self.model, wants_cache(self.model, example)
        if is_causal(model):
            facts = facts_of(model)
            probe = Probe.of(model, {}, **{key: x for key, x in example.kwargs.items() if key == "use_cache"})
            is_plain = probe is None or not probe.returns_cache or not with_cache
        elif has_encoder(model) and (row := next(rows_of(example, self.positional), None)):
            probe = Probe.of(model, row[0], use_cache=False)
            facts = {} if probe is None else generation_facts(model, row[0])
            is_plain = not with_cache and DECODER_IDS in row[1]
        else:
            return None, {}, data
        if probe is None:
            return None, facts, data
        if is_plain:
            return None, facts | {"only_looks_back": probe.only_looks_back()}, data
        calls = teacher_forced(model, data, self.positional, facts) if probe.source else windows(data, facts["context"])
        if (first := next(calls, None)) is None:
            raise DataError("the calibration data is empty: its attention_mask hides every token")
        network, interface = self._first_that_exports(probe, with_cache, first, facts["context"])
        facts |= interface.metadata
        if off := unsupported(facts["generation"]):
            note = (
                f"scores and prompts are generated without {' or '.join(off)}, in float too, despite the model's config"
            )
            interface = replace(interface, notes=(*interface.notes, note))
        if not probe.source:
            return (network, interface), facts, windows(chain([first], calls), facts["context"])
        fitted = (ModelCall((), fitted_inputs(interface, call.kwargs)) for call in chain([first], calls))
        return (network, interface), facts, fitted

    def _first_that_exports(
        self, probe: Probe, with_cache: bool, call: ModelCall, context: int | None
    ) -> tuple[Network, Program]:
        failure = ModelError(
            f"{type(self.model).__name__} gives other logits from call to call, or with use_cache=False"
        )
        for decoder, limit in probe.decoders(with_cache):
            try:
                network, interface = self._captured(decoder, call, min(filter(None, [context, limit]), default=None))
            except ModelError as error:
                failure = error
                continue
            if decoder.way is Way.UNCACHED:
                facts = interface.metadata | {"rows_alone": True, "only_looks_back": probe.only_looks_back()}
                interface = replace(interface, metadata=facts, notes=(*interface.notes, *[_NO_CACHE_NOTE] * with_cache))
            return network, interface
        raise failure

    def _captured(self, decoder: Decoder, call: ModelCall, context: int | None) -> tuple[Network, Program]:
        """The decoder's ids are the last input."""
        # torch takes an axis of length 1 to be fixed.
        inputs = {name: x.repeat(1, 2) if _are_ids(x) and x.shape[1] == 1 else x for name, x in call.kwargs.items()}
        name = next(reversed(inputs))
        inputs[name] = inputs[name][:, :context]
        cached = {CACHED: torch.zeros(_TRIAL_TOKENS)} if decoder.way is Way.CACHE_LENGTH else {}
        decoder.name_inputs(inputs | cached)
        network = self.network_of(decoder, ModelCall((), inputs | cached))
        length = network.input_specs([""] * len(network.inputs), [True] * len(network.inputs))[-1].shape[1]
        if isinstance(length, Axis):  # A few tokens do for the trial runs.
            inputs[name] = inputs[name][:, : max(_TRIAL_TOKENS, length.least)]
        interface = self.interface_of(decoder, ModelCall((), inputs), network)
        *others, ids = interface.inputs
        length, roles = ids.shape[1], set(map(role_of, network.graph.nodes))
        takes_one_token = ids.is_batched and isinstance(length, Axis) and length.least == 1
        # The cached keys tell a program how many tokens came before.
        knows_positions = Role.SCORES in roles or roles.isdisjoint(_POSITIONS)
        if decoder.way is not Way.UNCACHED and not (takes_one_token and knows_positions):
            raise ModelError("the model does not export for any number of tokens; set use_cache=False in its config")
        if isinstance(length, Axis):
            context = min(filter(None, [context, length.most]), default=None)
            ids = replace(ids, shape=(ids.shape[0], replace(length, most=context)))
        positional = self.positional if others else (name,)
        return network, replace(interface, inputs=(*others, ids), positional=positional, metadata={"context": context})


def _are_ids(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == 2 and not x.is_floating_point()
