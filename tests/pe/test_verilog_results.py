"""Verilog PEs against Icarus Verilog, and against RTL that others wrote."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hwsim
from hwsim.models.zoo import load_builtin
from tests.support.verilog import icarus_results, random_pe

pytest.importorskip("pyosys")

SEEDS = [129, 106, 51, 116, 46, 15]
"""They differ in kind, have tables, shifts and products among them, and are quick to synthesize."""
FPNEW_WRAPPER = """
module fma (input [15:0] a, b, acc, input [2:0] rounding, output [15:0] out);
  fpnew_fma #(.FpFormat(fpnew_pkg::FP16)) unit (
    .clk_i(1'b0), .rst_ni(1'b1), .operands_i({acc, b, a}), .is_boxed_i('1),
    .rnd_mode_i(fpnew_pkg::roundmode_e'(rounding)), .op_i(fpnew_pkg::FMADD), .op_mod_i(1'b0),
    .in_valid_i(1'b1), .flush_i(1'b0), .out_ready_i(1'b1), .result_o(out));
endmodule
"""
"""Its three operands share one port, and a role takes a whole port."""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    if not shutil.which("iverilog"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("iverilog is not installed")
    folder = tmp_path_factory.mktemp("random")
    pes = [random_pe(folder, seed) for seed in SEEDS]
    return dict(zip(SEEDS, zip(pes, icarus_results(folder, pes), strict=True), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_module_equals_icarus(simulated, seed):
    pe, expected = simulated[seed]
    assert len(np.unique(expected)) > 4
    spec = hwsim.accelerator("int8", pe.keys).spec
    for kernels in ("vector", "portable", "reference"):
        np.testing.assert_array_equal(hwsim.accelerator(spec, kernels=kernels).matmul(*pe.operands).values, expected)


def fpnew(folder, rounding):
    vendor = Path(pytest.importorskip("pythondata_cpu_cv32e40p").data_location) / "rtl" / "vendor"
    cells, unit = vendor / "pulp_platform_common_cells", vendor / "pulp_platform_fpnew" / "src"
    (folder / "fma.sv").write_text(FPNEW_WRAPPER)
    sources = [cells / "src" / "cf_math_pkg.sv", cells / "src" / "lzc.sv"]
    sources += [unit / f"fpnew_{name}.sv" for name in ("pkg", "classifier", "rounding", "fma")]
    keys = {"verilog": [*sources, folder / "fma.sv"], "include_dirs": [cells / "include"], "top": "fma"}
    keys |= {"ports": "a=a,b=b,acc=acc,out=out", "ties": {"rounding": rounding}}
    return hwsim.accelerator("fp16", {f"pe.{key}": value for key, value in keys.items()})


def full_range_operands(count):
    """Each triple of special codes, then random codes, and then sums that nearly cancel."""
    rng = np.random.default_rng(0)
    specials = np.array([0, 1, 0x3FF, 0x400, 0x3800, 0x3C00, 0x3C01, 0x7BFF, 0x7C00, 0x7C01, 0x7E00])
    triples = np.reshape(np.meshgrid(*[[*specials, *specials | 0x8000]] * 3), (3, -1))
    a, b, c = np.hstack([triples, rng.integers(0, 1 << 16, (3, 2 * count))]).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        c[-count:] = -(a * b)[-count:]
    return a[:, None, None], b[:, None, None], c[:, None, None]


@pytest.fixture(scope="module")
def nearest_even_fpnew(tmp_path_factory):
    return fpnew(tmp_path_factory.mktemp("fpnew"), 0)


def test_fpnew_equals_the_fp16_preset(nearest_even_fpnew):
    """Neither keeps a NaN's payload: each gives the quiet NaN 0x7E00, and so all bits are compared."""
    operands = full_range_operands(5000)
    expected = hwsim.accelerator("fp16").matmul(*operands).codes
    assert {0, 1, 0x8000, 0x7C00, 0x7E00} <= set(expected.ravel())
    np.testing.assert_array_equal(nearest_even_fpnew.matmul(*operands).codes, expected)


def test_a_network_gives_the_same_bits_on_fpnew(nearest_even_fpnew, digits):
    model, images = load_builtin("digits-resnet"), digits.images[:4]
    found, expected = (hwsim.compile(model, chip, example=images)(images) for chip in (nearest_even_fpnew, "fp16"))
    assert found.numpy().tobytes() == expected.numpy().tobytes()


def test_an_unpacked_array_has_the_first_product_at_its_lowest_index(tmp_path):
    (tmp_path / "m.sv").write_text("""
        typedef logic [7:0] pair [1:2];
        typedef struct {int sum;} total;
        module m (input pair a [2], input [7:0] b [3:0], input total acc, output [31:0] out);
          assign out = acc.sum + a[0][1] * b[0] + 10 * a[0][2] * b[1] + 100 * a[1][1] * b[2] + 1000 * a[1][2] * b[3];
        endmodule""")
    keys = {"pe.verilog": tmp_path / "m.sv", "pe.top": "m", "pe.ports": "a=a,b=b,acc=acc,out=out", "tree.size": 4}
    assert hwsim.accelerator("int8", keys, kernels="reference").matmul([1, 2, 3, 4], [5, 1, 3, 2]).values == 8925
