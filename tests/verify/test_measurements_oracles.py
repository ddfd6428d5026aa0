"""C arrays, $readmemh files and VCD clocks mean what a C compiler and a Verilog simulator make of them."""

import random
import shutil
import subprocess

import pytest

from hwsim.verify.measurements import Reading, read_measurement
from hwsim.verify.words import Word
from tests.verify.test_measurements_dumps import listed


def needs(tool):
    return pytest.mark.skipif(shutil.which(tool) is None, reason=f"needs {tool}")


def output_of(folder, *commands):
    return [subprocess.run(x, shell=True, cwd=folder, check=True, capture_output=True, text=True) for x in commands][-1]


def simulate(folder, body):
    (folder / "tb.v").write_text(f"module tb; {body} endmodule\n")
    lines = output_of(folder, "iverilog -o tb tb.v", "vvp -n tb").stdout.splitlines()
    return [None if set(line) & set("xXzZ") else int(line[1:]) for line in lines if line.startswith("=")]


C_ARRAYS = [
    "int NAME[2][3] = {{1, 2}, {3, 4, 5}}",
    "int NAME[][3] = {1, 2, 3, 4}",
    "int NAME[5] = {0}",
    "int NAME[3][2] = {1, {2}, {3}, 4,}",
    "int NAME[2][2][2] = {{1, 2, 3}, 4, 5, {6}}",
    "int NAME[2][2][2] = {{{1}, {2}}, {}}",
    "int NAME[] = {[3] = 7, 8, [1] = -2}",
    "int NAME[3][3] = {[1][2] = 5, 6, [0] = {[1] = 9}}",
    "int NAME[ROWS][COLS * 2] = {{ROWS, -(COLS << 2)}, {-7 / 2, 010, 0b11}}",
    "int8_t NAME[] = {0xFF, 0x80, 200, -1, 0x7f}",
    "uint8_t NAME[4] = {-1, 0xFFu, 256}",
    "static const unsigned short NAME[] = {-2, 1}",
    "signed char NAME[] = {0x90, 1}",
    "int32_t NAME[] = {0xFFFFFFFB, (int8_t)0xFE, (uint8_t)-1, 5L}",
    "int64_t NAME[] = {INT64_MIN, 0xFFFFFFFFFFFFFFFFULL, 1}",
]


@needs("gcc")
def test_c_arrays_hold_what_gcc_stores(tmp_path):
    arrays = {f"x{i}": array.replace("NAME", f"x{i}") for i, array in enumerate(C_ARRAYS)}
    head = "#include <stdint.h>\n#define ROWS 3\n#define COLS (ROWS - 1)\n"
    (tmp_path / "a.h").write_text(head + "".join(f"{array};\n" for array in arrays.values()))
    prints = ""
    for name, array in arrays.items():
        first = name + "[0]" * array.partition("=")[0].count("[")
        prints += f'for (int i = 0; i < sizeof {name} / sizeof {first}; i++) printf("%lld ", 0LL + (&{first})[i]);'
        prints += 'puts("");'
    (tmp_path / "a.c").write_text(f'#include <stdio.h>\n#include "a.h"\nint main(void) {{ {prints} }}\n')
    for name, line in zip(arrays, output_of(tmp_path, "gcc -w a.c", "./a.out").stdout.splitlines(), strict=True):
        found = read_measurement(tmp_path / "a.h", Word(64), Reading(name=name))
        assert listed(found) == [int(word) for word in line.split()], arrays[name]


@needs("iverilog")
def test_hex_files_hold_what_readmemh_loads(tmp_path):
    draw, body, found = random.Random(0), "", []
    for number in range(200):
        words = [
            draw.choice(["", "0b", "0x", "0B"]) + "".join(draw.choices("0011b9e", k=draw.randint(1, 2))) for _ in "ab"
        ]
        (tmp_path / f"{number}.hex").write_text(" ".join([*words, "12\n"]))
        found += listed(read_measurement(tmp_path / f"{number}.hex", Word(16, signed=False)))
        body += f'$readmemh("{number}.hex", m); for (i = 0; i < 3; i = i + 1) $display("=%0d", m[i]);\n'
    assert found == simulate(tmp_path, f"reg [15:0] m [0:2]; integer i; initial begin {body} end")


@needs("iverilog")
def test_a_vcd_is_sampled_at_each_posedge(tmp_path):
    levels = "10x1z0z1xzx01" + "".join(random.Random(0).choices("01xz", k=60))
    steps = "".join(f"#1 clk = 1'b{level}; #1 q = q + 1; " for level in levels)
    expected = simulate(
        tmp_path,
        f'reg clk; reg [7:0] q = 0; always @(posedge clk) $display("=%0d", q); '
        f'initial begin $dumpfile("a.vcd"); $dumpvars; {steps} end',
    )
    assert expected[:3] == [0, 2, 3]
    assert listed(read_measurement(tmp_path / "a.vcd", Word(8), Reading(name="q", clock="clk"))) == expected
