"""A program as something to call, and as a torch module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import DataError, ModelError, OperandError, SlowPathWarning, SpecError, suggest, warn
from hwsim.frontend.calls import (
    ModelCall,
    as_keywords,
    beside,
    by_name,
    copied,
    flatten_call,
    is_torch,
    tensors_in,
    to_torch,
)
from hwsim.frontend.decoding import (
    KVCache,
    Stepper,
    checked_ids,
    encoder_rows,
    fitted_inputs,
    needs_rows_alone,
    token_mask,
    unpadded_rows,
)
from hwsim.frontend.generation import Generation, Sampler, teacher_forcing_ids
from hwsim.frontend.generation_config import SETTINGS, overridden
from hwsim.graph.batches import Substitutes
from hwsim.graph.cache import (
    DECODER_IDS,
    DECODER_MASK,
    has_cache,
    is_encoder_decoder,
    runs_rows_alone,
    with_empty_cache,
)
from hwsim.graph.checks import check_keys_act, check_layer_rules, check_same_codes, slow_path_warnings
from hwsim.graph.executor import Event, Executor
from hwsim.graph.program import Place, Program, map_leaves, spec_of, with_netlists
from hwsim.graph.report import Report, Tally
from hwsim.graph.storage import load_program, save_program
from hwsim.graph.trace import Recorder, Trace
from hwsim.io import StrPath
from hwsim.spec import load_spec
from hwsim.spec.rules import matching

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from hwsim.frontend.capture import Capture
    from hwsim.frontend.pipeline import FloatTwin
else:
    from hwsim.frontend.lazy_module import LazyModule as Module

_GENERATE_OPTIONS = {"max_new_tokens", "use_cache", "temperature", "top_k", "top_p", "seed", "eos_token_id", "until"}


class Simulation(Module):
    """Takes and returns what the model does. Calls add to the report, and nothing else lasts between them."""

    def __init__(
        self,
        program: Program,
        kernels: str = "vector",
        twin: "FloatTwin | None" = None,
        substitutes: Substitutes | None = None,
    ) -> None:
        super().__init__()
        program = with_netlists(program)
        self.program, self.chip, self.twin = program, Accelerator(program.spec, kernels), twin
        self.executor, self.tally = Executor(program, self.chip.backend, substitutes), Tally(program)
        self.training = False

    def forward(self, *args: Any, first_sample: int = 0, **kwargs: Any) -> Any:
        """`first_sample` is the index of the batch's first sample, which keys stochastic rounding."""
        if runs_rows_alone(self.program):
            outputs = [self._logits_by_row(by_name(self.program.positional, ModelCall(args, kwargs)), first_sample)]
        else:
            outputs = self.executor.run(self.program_inputs(args, kwargs), first_sample, self.tally)
        if self.twin is None and not any(map(is_torch, tensors_in((args, kwargs)))):
            leaves = [copied(x) if isinstance(x, np.ndarray) else x for x in outputs]
        else:
            leaves = [beside((args, kwargs), to_torch(x)) if isinstance(x, np.ndarray) else x for x in outputs]
        if self.twin is not None:
            return self.twin.network.output_spec.unflatten(leaves)
        return map_leaves(leaves.__getitem__, self.program.structure)

    def _logits_by_row(self, named: dict[str, Any], first_sample: int) -> Any:
        """The rows of a padded batch run alone, without their padding, whose logits are 0."""
        if not needs_rows_alone(self.program, named):
            return self.executor.run(self.program_inputs((), named), first_sample, self.tally)[0]
        rows = enumerate((encoder_rows if is_encoder_decoder(self.program) else unpadded_rows)(named), first_sample)
        found = np.concatenate(
            [self.executor.run(self.program_inputs((), x), number, self.tally)[0][0] for number, x in rows]
        )
        ids, mask = (DECODER_IDS, DECODER_MASK) if is_encoder_decoder(self.program) else ("input_ids", "attention_mask")
        is_token = token_mask(named[ids], named.get(mask), mask)
        logits = np.zeros((*is_token.shape, found.shape[-1]), found.dtype)
        logits[is_token] = found
        return logits

    def step(
        self,
        ids: Any,
        cache: KVCache | None = None,
        *,
        attention_mask: Any = None,
        logits_to_keep: int = 1,
        first_sample: int = 0,
    ) -> tuple["Tensor", KVCache]:
        """Run a language model on the tokens after the cached ones: logits for the last few, and the longer cache.

        `attention_mask` hides padding among the ids. For an encoder-decoder, the first cache comes from `start`.
        """
        self._need_cache()
        tokens, stepper = checked_ids(ids), Stepper(self.executor)
        if cache is None and is_encoder_decoder(self.program):
            raise OperandError("an encoder-decoder's first step needs cache=sim.start(...), with the encoder's inputs")
        if not 1 <= logits_to_keep <= (length := tokens.shape[1]):
            raise OperandError(f"logits_to_keep must be from 1 to the {length} new tokens, not {logits_to_keep}")
        if attention_mask is not None and cache is not None:  # transformers' masks cover the cached tokens too.
            attention_mask = np.atleast_2d(as_numbers(attention_mask, "attention_mask"))[:, -length:]
        is_token, cache = token_mask(tokens, attention_mask), cache or KVCache()
        if is_token.all() and not cache.rows:
            logits, cache = stepper.step(tokens, cache, logits_to_keep, first_sample, self.tally)
        else:
            logits, cache = stepper.step_rows(tokens, is_token, cache, logits_to_keep, first_sample, self.tally)
        return beside(ids, to_torch(logits)), cache

    def start(self, *args: Any, **kwargs: Any) -> KVCache:
        """An encoder-decoder's empty cache for these inputs of the encoder, which runs in the first `step` from it."""
        if not is_encoder_decoder(self.program):
            raise ModelError("the program is not that of an encoder-decoder")
        rows = encoder_rows(by_name(self.program.positional, ModelCall(args, kwargs)))
        return KVCache(rows=tuple(KVCache(source=row) for row in rows))

    def generate(
        self,
        ids: Any = None,
        max_new_tokens: int = 20,
        *,
        use_cache: bool | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        eos_token_id: int | Sequence[int] | None = None,
        until: Callable[[Array], object] | None = None,
        first_sample: int = 0,
        **inputs: Any,
    ) -> "Tensor":
        """The ids with their continuation, up to the model's end-of-text token. Greedy at temperature 0.

        For an encoder-decoder, `ids` and `inputs` are the encoder's, and the result is laid out as transformers' is.
        `inputs` may also override the model's generation config. The cache is used if the program has one. `until`
        sees the result after each step, and stops all rows if true.
        """
        if use_cache:
            self._need_cache()
        if isinstance(ids, Mapping):  # A tokenizer's result.
            ids, inputs = None, {**ids, **inputs}
        program, sampler = self.program, Sampler(temperature, top_k, top_p, seed)
        given = {name: x for name, x in inputs.items() if x is not None and name not in SETTINGS}
        names = {
            "attention_mask",
            *([*program.parameters, DECODER_MASK] if is_encoder_decoder(program) else ["input_ids"]),
        }
        if unknown := min(given.keys() - names, default=None):
            raise OperandError(
                f"generate takes no '{unknown}'; {suggest(unknown, names | SETTINGS | _GENERATE_OPTIONS)}"
            )
        overrides = {name: x for name, x in inputs.items() if name in SETTINGS}
        settings = overridden(program.metadata.get("generation", {}), overrides, temperature)
        ends = program.metadata.get("eos", []) if eos_token_id is None else np.atleast_1d(eos_token_id).tolist()
        stepper, with_cache = Stepper(self.executor), use_cache is not False
        generation = Generation(stepper, self.tally, sampler, max_new_tokens, ends, with_cache, first_sample, settings)
        first = program.inputs[0].name if is_encoder_decoder(program) else "input_ids"
        if (ids is None) == (first not in given):
            raise OperandError(f"generate takes {first} once, as its first argument or by name")
        given.setdefault(first, ids)
        if is_encoder_decoder(program):
            tokens = generation.decoded(given, until)
        else:
            tokens = generation.continued(checked_ids(given[first]), given.get("attention_mask"), until)
        return beside(given, to_torch(tokens))

    def decoder_ids(self, generated: Any) -> "Tensor":
        """For a result of an encoder-decoder's `generate`, the decoder_input_ids that teacher-force it."""
        if not is_encoder_decoder(self.program):
            raise ModelError("the program is not that of an encoder-decoder")
        return beside(generated, to_torch(teacher_forcing_ids(self.program.metadata["decoder"], generated)))

    def _need_cache(self) -> None:
        if not has_cache(self.program):
            raise ModelError("the program has no KV cache; compile a causal language model with use_cache on")

    def logits(self, ids: Any, *, first_sample: int = 0) -> "Tensor":
        """A language model's logits, of shape (samples, tokens, vocabulary), however it was compiled or loaded."""
        tokens, stepper = checked_ids(ids), Stepper(self.executor)
        logits, _ = stepper.step(tokens, KVCache(), tokens.shape[1], first_sample, self.tally)
        return beside(ids, to_torch(logits))

    def trace(
        self, *args: Any, layers: str | Iterable[str] | None = None, first_sample: int = 0, **kwargs: Any
    ) -> Trace:
        """Operands, accumulators and outputs by name: of everything, or of what the `layers` patterns match."""
        recorder = Recorder(self.program, [layers] if isinstance(layers, str) else layers)
        self.executor.run(self.program_inputs(args, kwargs), first_sample, recorder)
        return recorder.trace()

    def trace_samples(self, samples: Iterable[tuple[int, Any]], layers: Iterable[str] | None = None) -> Trace:
        """One trace of samples from anywhere in a data set: (index, a batch of one) pairs.

        A batch is a tensor or a dict of keyword inputs. Their lengths may differ if the traced tensors' do not.
        """
        layers = None if layers is None else list(layers)
        recorder = Recorder(self.program, layers)
        traced = set(matching(layers, {x.name: x.kind for x in self.program.nodes if x.place is not Place.LAYOUT}))
        first_seen: dict[str, tuple[int, list[Any]]] = {}

        def watch(event: Event) -> None:
            name, sample = event.node.name, event.step.first_sample
            if name in traced:
                shapes = [getattr(x, "shape", None) for x in (*event.args, event.output)]
                first, expected = first_seen.setdefault(name, (sample, shapes))
                if shapes != expected:
                    raise DataError(
                        f"samples {first} and {sample} differ in length, so {name} has no one tensor for both; "
                        "take one sample at a time, or samples of one length"
                    )
            recorder(event)

        for index, batch in samples:
            self.executor.run(self.program_inputs((), as_keywords(self.program, batch)), index, watch)
        return recorder.trace()

    @property
    def capture(self) -> "Capture | None":
        """The float network and its calibration, to compile again from. A saved program has none."""
        return None if self.twin is None else self.twin.capture

    @property
    def uses_sample_numbers(self) -> bool:
        """Whether `first_sample` can change a result."""
        return bool(self.executor.substitutes) or any(
            spec.draws_on_each_read or spec.rounds_at_random or spec.draws_faults
            for spec in (self.program.spec, *(spec_of(self.program, node) for node in self.program.layers))
        )

    def sqnr(self, *args: Any, **kwargs: Any) -> dict[str, float | None]:
        """Each layer's output against the float model's on these inputs, in dB. The report then shows it."""
        if self.twin is None:
            raise ModelError("SQNR needs the float model, which a saved program does not hold")
        self.tally.sqnr_db = self.twin.sqnr_db(self.executor, self.program_inputs(args, kwargs))
        return dict(self.tally.sqnr_db)

    def report(self) -> Report:
        """Costs and widths of each layer, with the overflows of all calls since the last `reset`."""
        return self.tally.report()

    def reset(self) -> None:
        self.tally = Tally(self.program)

    def using(self, kernels: str) -> "Simulation":
        """The same program on the `vector`, `portable` or `reference` path. All give the same bits."""
        return Simulation(self.program, kernels, self.twin, self.executor.substitutes)

    def substituting(self, outputs: Substitutes) -> "Simulation":
        """The same program, in which layers give these outputs in place of their own, such as a chip's.

        Each is indexed by sample, and holds integer steps or floats, as a trace does. Masked elements stay simulated.
        """
        return Simulation(self.program, self.chip.kernels, self.twin, outputs)

    def on(self, chip: Accelerator | StrPath | Mapping[str, Any]) -> "Simulation":
        """The same scales and codes on another accelerator, or on this one with overrides. No calibration."""
        spec = load_spec(self.program.spec, chip) if isinstance(chip, Mapping) else accelerator(chip).spec
        changed = replace(self.program, spec=spec)
        check_layer_rules(changed)
        check_same_codes(self.program, changed)
        for node in self.program.layers if has_cache(changed) else ():
            if node.kind == "matmul" and spec_of(self.program, node).cache != spec_of(changed, node).cache:
                raise SpecError(f"changing the cache would change the codes of {node.name}; compile the model again")
        check_keys_act(changed)
        overall = datapath_of(spec).slow_path_warning if isinstance(chip, Mapping) else None
        for warning in filter(None, [overall, *slow_path_warnings(changed)]):
            warn(warning, SlowPathWarning)
        return Simulation(changed, self.chip.kernels, self.twin, self.executor.substitutes)

    def save(self, path: StrPath) -> None:
        save_program(self.program, path)

    def program_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        program, call = self.program, ModelCall(args, kwargs)
        if runs_rows_alone(program):
            call = ModelCall((), fitted_inputs(program, by_name(program.positional, call)))
        return with_empty_cache(program, flatten_call(program, call))

    def extra_repr(self) -> str:
        return f"{len(self.program.layers)} layers on {self.chip.summary}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.program, self.chip.kernels, None, self.executor.substitutes)

    def __deepcopy__(self, memo: Any = None) -> "Simulation":
        return self.using(self.chip.kernels)

    __copy__ = __deepcopy__


def load(path: StrPath, *, kernels: str = "vector") -> Simulation:
    """A program that `Simulation.save` wrote. It gives arrays unless it gets a tensor, and dicts for structures."""
    return Simulation(load_program(path), kernels)
