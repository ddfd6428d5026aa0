"""The PEs in examples/pe do what their comments say."""

import numpy as np
import pytest

import hwsim
from tests.support import ROOT

pytest.importorskip("pyosys")
EXAMPLES = ROOT / "examples" / "pe"


def operands(bits):
    """Random ones, with starts at both ends of the accumulator's range, and the largest products."""
    rng, limit = np.random.default_rng(0), 1 << bits - 1
    a, b, c = rng.integers(-128, 128, (6, 40)), rng.integers(-128, 128, (40, 9)), rng.integers(-limit, limit, (6, 9))
    a[0], b[:, 0], b[:, 1] = -128, -128, 127
    c[:2, 0], c[:2, 1] = limit - 1, -limit
    return a, b, c


def lower_or_sums(a, b, c, low):
    sums = c
    for k in range(len(b)):
        products = np.outer(a[:, k], b[k])
        sums = ((sums >> low) + (products >> low) << low) + (sums | products) % (1 << low)
    return sums % (1 << 24)


@pytest.mark.parametrize(("changes", "low"), [({}, 4), ({"pe.parameters.LOW": 0}, 0)])
def test_the_lower_or_adder_ors_its_low_bits(changes, low):
    a, b, c = operands(24)
    result = hwsim.accelerator(EXAMPLES / "lower_or.yaml", changes).matmul(a, b, c)
    assert (result.codes == lower_or_sums(a, b, c, low)).all()
    assert (result.codes == (a @ b + c) % (1 << 24)).all() == (low == 0)


def test_the_lower_or_adder_is_the_same_in_python():
    hwsim.load_plugin(EXAMPLES / "lower_or.py")
    a, b, c = operands(24)
    result = hwsim.accelerator(EXAMPLES / "lower_or.yaml", {"pe.model": "lower_or"}).matmul(a, b, c)
    assert (result.codes == lower_or_sums(a, b, c, 4)).all()


@pytest.mark.parametrize(("changes", "bits"), [({}, 24), ({"pe.parameters.BITS": 16, "accumulator.bits": 16}, 16)])
def test_the_pipelined_mac_is_a_saturating_accumulator(changes, bits):
    a, b, c = operands(bits)
    expected = hwsim.accelerator("int8", {"accumulator.bits": bits}).matmul(a, b, c)
    assert expected.overflows > 0
    result = hwsim.accelerator(EXAMPLES / "pipelined_mac.yaml", changes).matmul(a, b, c)
    assert (result.values == expected.values).all()
