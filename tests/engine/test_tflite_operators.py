"""TFLite's operators: the kernels against the reference, and against LiteRT's reference kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("ai_edge_litert")

from tests.support.tflite_operators import CASES, Draw, both, in_hwsim

each_operator = pytest.mark.parametrize(("name", "kind"), CASES)
SEEDS = st.integers(0, 2**32)


@each_operator
@settings(max_examples=6)
@given(seed=SEEDS)
def test_it_equals_litert(name, kind, seed):
    found, expected = both(name, kind, seed, 1000)
    follows_libm = name.startswith("GELU") and kind == "int16"  # A rare entry of its table depends on the C library.
    np.testing.assert_allclose(found, expected.astype(int), 0, follows_libm)


@each_operator
@settings(max_examples=3)
@given(seed=SEEDS)
def test_it_equals_the_reference_and_counts_the_same_clipping(name, kind, seed):
    run = Draw(seed, 24).operator(name, kind)
    np.testing.assert_equal(in_hwsim(run), in_hwsim(run, "reference"))
