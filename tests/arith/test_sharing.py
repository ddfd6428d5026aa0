"""Buffers that are used again, and work that threads share."""

import threading
import time

import numpy as np
import pytest

from hwsim.arith.buffers import aligned, padded
from hwsim.arith.threads import get_threads, run_all


def test_a_buffer_is_used_again_only_once_no_view_of_it_is_left():
    first = aligned(100_000, np.int32)
    address, view = first.ctypes.data, first.reshape(10, -1).T[1:].view(np.uint32)
    first[:] = 7
    del first
    others = [aligned(100_000, np.int32) for _ in range(50)]
    assert address not in [other.ctypes.data for other in others]
    assert (view == 7).all()
    del view
    assert aligned(90_000, np.float32).ctypes.data == address


@pytest.mark.parametrize("pairs", [[(0, 0)] * 3, [(0, 0), (1, 2), (0, 0)], [(2, 0), (0, 1), (1, 1)]])
def test_padding_equals_numpys(pairs):
    x = np.arange(60, dtype=np.int8).reshape(3, 4, 5).transpose(1, 2, 0)
    expected = np.pad(x, pairs, constant_values=-3).astype(np.int16)
    np.testing.assert_array_equal(padded(x, pairs, np.array(-3), expected.dtype), expected, strict=True)


def test_tasks_share_the_threads_and_their_outcomes_keep_their_order(use_threads):
    use_threads(4)
    both = threading.Barrier(2, timeout=60)

    def task(number):
        both.wait()
        share = get_threads()
        both.wait()
        return share, run_all(lambda inner: 10 * number + inner, range(3))

    assert run_all(task, [1, 2]) == [(2, [10, 11, 12]), (2, [20, 21, 22])]
    assert get_threads() == 4


def test_an_error_in_the_caller_ends_a_long_task_on_another_thread(use_threads):
    use_threads(2)
    caller, both, ended = threading.get_ident(), threading.Barrier(2, timeout=60), threading.Event()

    def task(_):
        both.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        try:
            run_all(time.sleep, [0.01] * 10_000)
        finally:
            ended.set()

    with pytest.raises(KeyboardInterrupt):
        run_all(task, [1, 2])
    assert ended.wait(30)
