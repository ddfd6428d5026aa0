"""Bugs to plant in a copy of the Verilog design, and how hwsim must name each."""

import shutil
from typing import NamedTuple

from tests.support.rtl_example import EXAMPLE


class Bug(NamedTuple):
    case: str
    """A directed case that tells it from other bugs. Tests run only that one, for speed; the benchmark runs all."""
    edits: list[tuple[str, str, str]]
    """A file, text that it holds once, and what that becomes."""
    finding: dict
    """What the first finding of `hwsim compare` must hold."""

    def part_of(self, finding):
        return {key: finding.get(key) for key in self.finding}


def datapath(key, value):
    return {"kind": "datapath", "settings": {key: value}}


ROWS, COLS, ACCUMULATOR_BITS = 4, 6, 18
SETTINGS = {"array.rows": ROWS, "array.cols": COLS, "accumulator.bits": ACCUMULATOR_BITS}
TIES_TO_EVEN = "half && (sticky || floor[0])"

BUGS = {
    "wrap for saturate": Bug(
        "extremes", [("fit.v", "SATURATE != 0 && !fits ? limit : ", "")], datapath("accumulator.overflow", "wrap")
    ),
    "accumulator one bit short": Bug(
        "extremes",
        [
            ("fit.v", "wide[IN_BITS-1:OUT_BITS-1];", "wide[IN_BITS-1:OUT_BITS-2];"),
            ("fit.v", "wire [IN_BITS-OUT_BITS:0] top", "wire [IN_BITS-OUT_BITS+1:0] top"),
            ("fit.v", "{1'b1, {(OUT_BITS - 1) {1'b0}}}", "{2'b11, {(OUT_BITS - 2) {1'b0}}}"),
        ],
        datapath("accumulator.bits", ACCUMULATOR_BITS - 1),
    ),
    "ties away from zero": Bug(
        "requantize",
        [("requantizer.v", TIES_TO_EVEN, "half && (sticky || !negative)")],
        datapath("requantize.rounding", "nearest_away"),
    ),
    "ties up": Bug(
        "requantize", [("requantizer.v", TIES_TO_EVEN, "half")], datapath("requantize.rounding", "nearest_up")
    ),
    "truncation for rounding": Bug(
        "requantize", [("requantizer.v", " + $signed({1'b0, round_up})", "")], datapath("requantize.rounding", "floor")
    ),
    "bias added last": Bug(
        "bias",
        [
            ("accelerator.v", "in_first ? bias :", "in_first ? 0 :"),
            (
                "accelerator.v",
                "!in_first ? 0 : bias_by_row ? in_address : in_tile",
                "bias_by_row ? out_address : out_tile",
            ),
            (
                "accelerator.v",
                "wire [ACC_BITS-1:0] total = out_last ? sum : 0;",
                """wire signed [64:0] biased = $signed(sum) + $signed(biases[c*64+:64]);
                wire [ACC_BITS-1:0] total;
                fit #(65, ACC_BITS, SATURATE) fit_total (.wide(biased), .fitted(total));""",
            ),
        ],
        datapath("bias.position", "last"),
    ),
    "product register of 15 bits": Bug(
        "extremes",
        [("pe.v", "INPUT_BITS + WEIGHT_BITS + 1;", "INPUT_BITS + WEIGHT_BITS - 1;")],
        {"kind": "datapath", "settings": {"product.bits": 15, "product.overflow": "wrap"}},
    ),
    "product not sign-extended": Bug(
        "requantize",
        [("pe.v", "sum_in + product;", "sum_in + $signed({1'b0, product[INPUT_BITS+WEIGHT_BITS-1:0]});")],
        {"kind": "sign_extension", "bits": 16},
    ),
    "inputs read as unsigned": Bug(
        "products",
        [("pe.v", "INPUT_SIGNED != 0 && a_in[INPUT_BITS-1]", "1'b0")],
        {"kind": "signedness", "of": "inputs"},
    ),
    "weights read as unsigned": Bug(
        "products",
        [("pe.v", "WEIGHT_SIGNED != 0 && weight[WEIGHT_BITS-1]", "1'b0")],
        {"kind": "signedness", "of": "weights"},
    ),
    "result bus bit stuck at 1": Bug(
        "random",
        [("accelerator.v", "ACC_BITS+:ACC_BITS] = total;", "ACC_BITS+:ACC_BITS] = total | 1 << 5;")],
        {"kind": "stuck_bit", "bits": [5], "levels": [1]},
    ),
    "weight bit stuck at 0 in one PE": Bug(
        "random",
        [
            ("pe.v", "OVERLAPPED    = 0\n", "OVERLAPPED    = 0,\n    parameter STUCK = 0\n"),
            ("pe.v", "weight[WEIGHT_BITS-1], weight};", "weight[WEIGHT_BITS-1], weight} & ~STUCK;"),
            ("pe_array.v", "OVERLAPPED) pe (", "OVERLAPPED, r == 2 && c == 4 ? 8 : 0) pe ("),
        ],
        {"kind": "stuck_bit", "of": "weight", "bits": [3], "levels": [0], "row": 2, "col": 4},
    ),
    "dead row of PEs": Bug(
        "random",
        [("pe_array.v", ".a_in(a[r][c])", ".a_in(r == 1 ? {INPUT_BITS{1'b0}} : a[r][c])")],
        {"kind": "dead_row", "row": 1},
    ),
    "dead column": Bug(
        "pes",
        [("pe_array.v", "= sum[ROWS][c];", "= c == 3 ? 0 : sum[ROWS][c];")],
        {"kind": "dead_column", "columns": [3], "of": "array"},
    ),
    "outputs a cycle late": Bug(
        "random",
        [
            ("accelerator.v", ".y(outputs[c*OUTPUT_BITS+:OUTPUT_BITS])", ".y(y)"),
            (
                "accelerator.v",
                "      requantizer #(",
                """      wire [OUTPUT_BITS-1:0] y;
                delay #(OUTPUT_BITS, 1) late (clk, reset, y, outputs[c*OUTPUT_BITS+:OUTPUT_BITS]);
                requantizer #(""",
            ),
        ],
        {"kind": "shifted", "shift": COLS},
    ),
}


def planted(edits, folder):
    """A copy of the design in `folder`, edited."""
    shutil.copytree(EXAMPLE / "design", folder)
    for name, old, new in edits:
        text = (folder / name).read_text(encoding="utf-8")
        assert text.count(old) == 1, f"{name} must hold {old!r} exactly once"
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")
    return folder
