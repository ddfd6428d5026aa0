"""Running tasks on a Dask scheduler that someone else has started. Nothing here listens on a port."""

import pickle
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from hwsim import __version__
from hwsim.arith.threads import set_threads
from hwsim.errors import HwsimError, SlowPathWarning, first_line, ignoring_warnings, needing_extra, warn
from hwsim.explore.store import code_hash
from hwsim.usercode import USER_MODULES

with needing_extra("cluster", "running on a Dask scheduler"):
    import cloudpickle
    import distributed

CONNECT_SECONDS = 5
# Enough that no worker idles while the next task travels, and few enough that shards need not fit in memory together.
_TASKS_A_THREAD = 2


class Shared(NamedTuple):
    """A placeholder in a task's arguments for an object that every worker holds."""

    name: str


class Job(NamedTuple):
    tag: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Parcel(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler hands a plug-in once to each worker, also to a late one. Scattered data dies with its workers."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    @cached_property
    def content(self) -> Any:
        return pickle.loads(self.pickled)


def _pickled(thing: Any) -> bytes:
    # A worker cannot import the user's own files.
    for name in [name for name in sys.modules if name.startswith(USER_MODULES)]:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return bytes(cloudpickle.dumps(thing))


def _version() -> str:
    return f"{__version__} (source {code_hash()})"


def _work(version: str, call: bytes) -> Any:
    import torch

    if version != _version():
        raise HwsimError(f"a worker has hwsim {_version()}, and this machine {version}; install the same on all")
    # Dask runs one task for each of a worker's threads, so a task gets one core.
    set_threads(1)
    torch.set_num_threads(1)
    function, arguments = pickle.loads(call)
    parcels = distributed.get_worker().plugins
    return function(*(parcels[x.name].content if isinstance(x, Shared) else x for x in arguments))


class Cluster:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._shared: set[Shared] = set()
        self._retired: set[Shared] = set()
        self._running: dict[Any, tuple[Any, set[Shared]]] = {}

    def share(self, thing: Any) -> Shared:
        shared = Shared(f"hwsim-{secrets.token_hex(8)}")
        self._shared.add(shared)
        parcel = _Parcel(_pickled(thing))
        with self._reaching():
            try:
                self.client.register_plugin(parcel, name=shared.name)
            except OSError:  # A worker died as it was sent. The others must be known to have it.
                self.client.register_plugin(parcel, name=shared.name)
        return shared

    def retire(self, shared: Shared) -> None:
        """Let the workers drop a shared object once the tasks so far are done."""
        self._retired.add(shared)

    def run(self, tasks: Iterable[Job]) -> Iterator[tuple[Any, Any]]:
        """Each task's tag with its result or its exception, as they finish. Tasks are drawn as there is room."""
        finished = distributed.as_completed(loop=self.client.loop)
        if not self._threads():
            warn("the scheduler has no workers yet; waiting for one", SlowPathWarning)
        for task in tasks:
            call = _pickled((task.function, task.arguments))
            with self._reaching(), ignoring_warnings(UserWarning):  # Dask frowns on a task of a shard's size.
                future = self.client.submit(_work, _version(), call, key=f"hwsim-{secrets.token_hex(8)}")
            self._running[future] = task.tag, {x for x in task.arguments if isinstance(x, Shared)}
            finished.add(future)
            while finished.has_ready() or len(self._running) >= _TASKS_A_THREAD * max(self._threads(), 1):
                yield self._outcome(next(finished))
        yield from map(self._outcome, finished)

    def clear(self) -> None:
        """Leave nothing behind on the scheduler or its workers."""
        if self.client.status == "running":
            with self._reaching():
                self.client.cancel(list(self._running))
            self._drop(self._shared)

    def _threads(self) -> int:
        with self._reaching():
            return int(sum(self.client.nthreads().values()))

    def _outcome(self, future: Any) -> tuple[Any, Any]:
        tag, _ = self._running.pop(future)
        with self._reaching():
            outcome = future.exception() if future.status == "error" else future.result()
        self._drop(self._retired.difference(*(used for _, used in self._running.values())))
        return tag, outcome

    def _drop(self, unused: set[Shared]) -> None:
        for shared in list(unused):
            self._shared.discard(shared)
            self._retired.discard(shared)
            with self._reaching(), suppress(OSError):  # A worker that has just died holds nothing.
                self.client.unregister_worker_plugin(shared.name)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise HwsimError(f"lost the Dask scheduler or a worker: {first_line(error)}") from error


@contextmanager
def connected(scheduler: Any) -> Iterator[Cluster]:
    """Connect to a scheduler's address, or use a `distributed.Client`, which is left open."""
    is_ours = not isinstance(scheduler, distributed.Client)
    cluster = Cluster(_client(scheduler) if is_ours else scheduler)
    try:
        yield cluster
    finally:
        try:
            cluster.clear()
        finally:
            if is_ours:
                cluster.client.close()


def _client(address: Any) -> Any:
    # Without an address, Dask would start a cluster of its own, with open ports.
    if not isinstance(address, str) or not address.strip():
        raise HwsimError(f"a scheduler is an address such as tcp://HOST:8786, or a Dask client, not {address!r}")
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise HwsimError(f"cannot reach a Dask scheduler at {address}: {first_line(error)}") from error
