"""Random faults forced into a copy of the Verilog design, beside what hwsim predicts and what `compare` finds."""

from typing import NamedTuple

import numpy as np

import hwsim
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Site
from hwsim.verify.comparison import compare
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.vectors import Signal, Workload
from hwsim.verify.words import Word
from tests.support.rtl_bugs import SETTINGS, planted
from tests.support.rtl_example import run_bench

SITES = ("input", "weight", "product", "sum")


class Trial(NamedTuple):
    fault: dict
    is_predicted: bool
    """Whether the design gave hwsim's faulty accumulators, all of them."""
    is_visible: bool
    named: list
    """The faults that `compare` names from the sound export, for a permanent one that is visible."""


def edits(fault):
    """The product wire has a 17th bit, which repeats the sign."""
    (row, col), bit, site = fault["pe"], fault["bit"], fault["site"]
    when = f" && bench.busy && bench.cycles == {fault['cycle']}" if "cycle" in fault else ""
    mask = f"(is_hit ? 64'd{(3 if (site, bit) == ('product', 15) else 1) << bit} : 64'd0)"
    forced = {"stuck_0": "& ~", "stuck_1": "|", "flip": "^"}[fault["kind"]] + mask
    by_site = {
        "input": [
            ("[ INPUT_BITS-1:0] a_in,", "[ INPUT_BITS-1:0] a_given,"),
            ("  // One more bit", f"  wire [INPUT_BITS-1:0] a_in = a_given {forced};\n  //"),
        ],
        "weight": [
            ("weight <= weight_in;\n    end else", f"weight <= weight_in {forced};\n    end else"),
            ("weight <= next_weight;", f"weight <= next_weight {forced};"),
        ],
        "product": [
            ("product = a * b;", f"sound = a * b;\n  wire signed [PRODUCT_BITS-1:0] product = sound {forced};")
        ],
        "sum": [("sum   <= next_sum;", f"sum <= next_sum {forced};")],
    }
    if (site, fault["kind"]) == ("weight", "flip"):  # It stays flipped.
        by_site[site] = [("endmodule", f"always @(negedge clk) weight <= weight {forced};\nendmodule")]
    return [
        ("pe.v", "OVERLAPPED    = 0\n", "OVERLAPPED = 0, IS_FAULTY = 0\n"),
        ("pe.v", "sum\n);\n", f"sum\n);\n  wire is_hit = IS_FAULTY{when};\n"),
        ("pe_array.v", "OVERLAPPED) pe (", f"OVERLAPPED, r == {row} && c == {col}) pe ("),
        *[("pe_array.v", ".a_in(", ".a_given(")] * (site == "input"),
        *(("pe.v", *edit) for edit in by_site[site]),
    ]


def trial(number, folder):
    """Even numbers are permanent faults, and odd ones flips. Sites and timings take turns."""
    rng, site = np.random.default_rng(number), SITES[number // 2 % 4]
    chip = hwsim.accelerator("int8", SETTINGS | {"array.timing": ("systolic", "overlapped")[number // 8 % 2]})
    a, b = (rng.integers(-128, 128, shape) for shape in ((24, 10), (10, 11)))
    bias = Signal(rng.integers(-9999, 9999, (1, 1, 11)), Word(64))
    sound = Workload.of_matrices("case", *chip.operands(a, b)).with_tensors(bias=bias)
    fault = {"site": site, "kind": "flip" if number % 2 else f"stuck_{rng.integers(2)}"}
    fault["bit"] = int(rng.integers(holder_of(chip.spec, Site(site)).bits))
    fault["pe"] = rng.integers([chip.spec.array.rows, chip.spec.array.cols]).tolist()
    fault |= {"cycle": int(rng.integers(sound.cycles))} if number % 2 else {}
    for name, spec in (("sound", chip.spec), ("faulty", chip.spec.updated({"faults": [fault]}))):
        write_export(folder / name, [sound.on(spec).solved()], Layout(arrangement="tiles"))
    done = run_bench(folder / "faulty", folder / "dumps", "--design", planted(edits(fault), folder / "design"))
    assert done.cases, done.err
    is_predicted = compare(folder / "faulty", folder / "dumps", explain=False).passes
    found = compare(folder / "sound", folder / "dumps", explain=not number % 2)
    return Trial(
        fault, is_predicted, not found.passes, found.findings[0].details.get("faults", []) if found.findings else []
    )
