"""A program as something to call, and as a torch module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator, accelerator, checked_first_sample
from hwsim.errors import DataError, ModelError, OperandError, SlowPathWarning, SpecError, warn
from hwsim.frontend.calls import ModelCall, as_keywords, beside, copied, flatten_call, is_torch, tensors_in, to_torch
from hwsim.frontend.generation import KVCache, Sampler, check_fits, checked_ids, without_padding_mask
from hwsim.graph.batches import Substitutes
from hwsim.graph.cache import has_cache, with_empty_cache
from hwsim.graph.checks import check_keys_act, check_layer_rules, check_same_codes, slow_path_warnings
from hwsim.graph.executor import Event, Executor
from hwsim.graph.program import Place, Program, map_leaves, refs, spec_of, with_netlists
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

_SAMPLES_A_POSITION = 1 << 20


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
        self._executor, self.tally = Executor(program, self.chip.backend, substitutes), Tally(program)
        self.training = False

    def forward(self, *args: Any, first_sample: int = 0, **kwargs: Any) -> Any:
        """`first_sample` is the index of the batch's first sample, which keys stochastic rounding."""
        outputs = self._executor.run(self._inputs(args, kwargs), first_sample, self.tally)
        if has_cache(self.program):
            outputs = outputs[:1]
        if self.twin is None and not any(map(is_torch, tensors_in((args, kwargs)))):
            leaves = [copied(x) if isinstance(x, np.ndarray) else x for x in outputs]
        else:
            leaves = [beside((args, kwargs), to_torch(x)) if isinstance(x, np.ndarray) else x for x in outputs]
        if self.twin is not None:
            return self.twin.network.output_spec.unflatten(leaves)
        return map_leaves(leaves.__getitem__, self.program.structure)

    def step(
        self, ids: Any, cache: KVCache | None = None, *, logits_to_keep: int = 1, first_sample: int = 0
    ) -> tuple["Tensor", KVCache]:
        """Run a language model on the tokens after the cached ones: logits for the last few, and the longer cache."""
        if not has_cache(self.program):
            raise ModelError("the program has no KV cache; compile a causal language model with use_cache on")
        tokens, past = checked_ids(ids), 0 if cache is None else cache.tokens
        samples, length = tokens.shape
        check_fits(past, length, self.program.metadata["context"])
        if not 1 <= logits_to_keep <= length:
            raise OperandError(f"logits_to_keep must be from 1 to the {length} new tokens, not {logits_to_keep}")
        held = with_empty_cache(self.program, [tokens])[2:] if cache is None else cache.tensors
        bits_a_token = samples * self.program.metadata["cache_bits"]
        if len(held) != len(self.program.inputs) - 2 or (cache is not None and cache.bits != past * bits_a_token):
            raise OperandError("the cache comes from another program, or a batch of another size")
        # Or every step would repeat the random draws of the first.
        number = (checked_first_sample(first_sample) + past * _SAMPLES_A_POSITION) % _SAMPLES_A_POSITION**2
        logits, *tensors = self._executor.run([tokens, np.array(logits_to_keep), *held], number, self.tally)
        bits = (past + length) * bits_a_token
        return beside(ids, to_torch(logits[:, -logits_to_keep:])), KVCache(past + length, tuple(tensors), bits)

    def generate(
        self,
        ids: Any,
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
    ) -> "Tensor":
        """The ids with their continuation, up to the model's end-of-text token. Greedy at temperature 0.

        The cache is used if the program has one. `until` sees the ids after each step, and stops all rows if true.
        """
        sampler, tokens, facts = Sampler(temperature, top_k, top_p, seed), checked_ids(ids), self.program.metadata
        if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 0:
            raise OperandError(f"max_new_tokens must be a whole number from 0, not {max_new_tokens!r}")
        check_fits(tokens.shape[1], max_new_tokens, facts.get("context"))
        ends = facts.get("eos", []) if eos_token_id is None else np.atleast_1d(eos_token_id).tolist()
        cache, has_ended = None, np.zeros(len(tokens), bool)
        for position in range(tokens.shape[1], tokens.shape[1] + max_new_tokens):
            if use_cache or has_cache(self.program):
                cache = None if use_cache is False else cache
                logits, cache = self.step(tokens[:, cache.tokens if cache else 0 :], cache, first_sample=first_sample)
            else:
                logits = self.logits(tokens, first_sample=first_sample)
            chosen = tokens[:, -1].copy()  # A row that has ended repeats its last token while the others go on.
            for row in np.flatnonzero(~has_ended).tolist():
                chosen[row] = sampler.choose(self.chip.backend, logits[row, -1].numpy(), first_sample + row, position)
            tokens = np.column_stack([tokens, chosen])
            has_ended |= np.isin(chosen, ends)
            if (until is not None and until(tokens)) or has_ended.all():
                break
        return beside(ids, to_torch(tokens))

    def logits(self, ids: Any, *, first_sample: int = 0) -> "Tensor":
        """A language model's logits, of shape (samples, tokens, vocabulary), however it was compiled or loaded."""
        tokens, names = checked_ids(ids), [x.name for x in self.program.inputs]
        mask = {"attention_mask": np.ones_like(tokens)} if "attention_mask" in names else {}
        fixed = {name: x for name, x in self.program.parameters.items() if not any(refs(x))}
        given = {"input_ids" if "input_ids" in names else names[0]: tokens, **mask, **fixed}
        logits = self._executor.run(self._inputs((), given), first_sample, self.tally)[0]
        if np.shape(logits)[:-1] != tokens.shape:
            raise ModelError(f"the model is no language model: it gives {np.shape(logits)}, not logits for each token")
        return beside(ids, to_torch(logits))

    def trace(
        self, *args: Any, layers: str | Iterable[str] | None = None, first_sample: int = 0, **kwargs: Any
    ) -> Trace:
        """Operands, accumulators and outputs by name: of everything, or of what the `layers` patterns match."""
        recorder = Recorder(self.program, [layers] if isinstance(layers, str) else layers)
        self._executor.run(self._inputs(args, kwargs), first_sample, recorder)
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
            self._executor.run(self._inputs((), as_keywords(self.program, batch)), index, watch)
        return recorder.trace()

    @property
    def capture(self) -> "Capture | None":
        """The float network and its calibration, to compile again from. A saved program has none."""
        return None if self.twin is None else self.twin.capture

    @property
    def uses_sample_numbers(self) -> bool:
        """Whether `first_sample` can change a result."""
        return bool(self._executor.substitutes) or any(
            spec.draws_on_each_read or spec.rounds_at_random
            for spec in (spec_of(self.program, node) for node in self.program.layers)
        )

    def sqnr(self, *args: Any, **kwargs: Any) -> dict[str, float | None]:
        """Each layer's output against the float model's on these inputs, in dB. The report then shows it."""
        if self.twin is None:
            raise ModelError("SQNR needs the float model, which a saved program does not hold")
        self.tally.sqnr_db = self.twin.sqnr_db(self._executor, self._inputs(args, kwargs))
        return dict(self.tally.sqnr_db)

    def report(self) -> Report:
        """Costs and widths of each layer, with the overflows of all calls since the last `reset`."""
        return self.tally.report()

    def reset(self) -> None:
        self.tally = Tally(self.program)

    def using(self, kernels: str) -> "Simulation":
        """The same program on the `vector`, `portable` or `reference` path. All give the same bits."""
        return Simulation(self.program, kernels, self.twin, self._executor.substitutes)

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
        return Simulation(changed, self.chip.kernels, self.twin, self._executor.substitutes)

    def save(self, path: StrPath) -> None:
        save_program(self.program, path)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        if has_cache(self.program):
            kwargs = without_padding_mask(kwargs)
        return with_empty_cache(self.program, flatten_call(self.program, ModelCall(args, kwargs)))

    def extra_repr(self) -> str:
        return f"{len(self.program.layers)} layers on {self.chip.summary}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.program, self.chip.kernels, None, self._executor.substitutes)

    def __deepcopy__(self, memo: Any = None) -> "Simulation":
        return self.using(self.chip.kernels)

    __copy__ = __deepcopy__


def load(path: StrPath, *, kernels: str = "vector") -> Simulation:
    """A program that `Simulation.save` wrote. It gives arrays unless it gets a tensor, and dicts for structures."""
    return Simulation(load_program(path), kernels)
