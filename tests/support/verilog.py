"""Seeded random PEs in Verilog, and their results on Icarus Verilog."""

import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

KINDS = ("step", "block", "multiplier", "pipeline", "sync", "async", "active_low", "load_only")
"""The last four keep their own accumulators."""
ROWS, DEPTH, COLUMNS = 3, 6, 4


class RandomLogic:
    """Declares wires and tables of mixed widths and signs. With `may_be_x`, indexes and divisors go unguarded."""

    def __init__(self, rng, stem, may_be_x):
        self.rng, self.stem, self.may_be_x, self.lines = rng, stem, may_be_x, []

    def leaf(self, signals):
        name, width = self.rng.choice(signals)
        low = self.rng.randrange(width)
        size, sign = self.rng.randint(1, 9), self.rng.choice(["", "s"])
        part = f"{name}[{self.rng.randint(low, width - 1)}:{low}]"
        return self.rng.choice([name] * 4 + [part, f"$signed({part})", f"{size}'{sign}d{self.rng.getrandbits(size)}"])

    def index(self, signals):
        name, _ = self.rng.choice(signals)
        return f"{name}[{2 + (self.may_be_x and self.rng.random() < 0.4)}:0]"

    def table(self, signals):
        rng, name, width = self.rng, f"t{len(self.lines)}", self.rng.randint(2, 10)
        first, words = rng.choice([0, 0, 3]), [rng.getrandbits(width) for _ in range(8)]
        self.lines.append(f"reg {rng.choice(['', 'signed'])} [{width - 1}:0] {name} [{first}:{first + 7}];")
        if rng.random() < 0.5:
            Path(f"{self.stem}_{name}.hex").write_text("".join(f"{word:x}\n" for word in words))
            self.lines.append(f'initial $readmemh("{self.stem.name}_{name}.hex", {name});')
        else:
            self.lines.append(
                f"initial for (int i = 0; i < 8; i = i + 1) {name}[i + {first}] = i * {words[0]} ^ {words[1]};"
            )
        return f"{name}[{self.index(signals)} + {first}]"

    def expression(self, signals, depth):
        if depth == 0:
            return self.leaf(signals)
        rng = self.rng
        x, y = (self.expression(signals, rng.randrange(depth)) for _ in range(2))
        name, width = rng.choice(signals)
        guard = "" if self.may_be_x and rng.random() < 0.4 else " | 2'sd1"
        choices = [
            lambda: f"({x} {rng.choice('+-&|^')} {y})",
            lambda: f"({x} {rng.choice('+-')} {y})",
            lambda: f"({x} * {rng.choice(['$signed', ''])}({self.index(signals)}))",
            lambda: f"({x} {rng.choice(['<<', '>>', '>>>', '<<<'])} {rng.choice([self.index(signals), 3, 30])})",
            lambda: f"({x} {rng.choice(['<', '<=', '>', '>=', '==', '!=', '&&', '||'])} {y})",
            lambda: f"({rng.choice(['-', '~', '!', '&', '|', '^'])}{x})",
            lambda: f"{rng.choice(['$signed', '$unsigned'])}({x})",
            lambda: f"({self.leaf(signals)} > {self.leaf(signals)} ? {x} : {y})",
            lambda: f"{{{x}, {{2{{{self.index(signals)}}}}}}}",
            lambda: f"({name} {rng.choice('/%')} ({rng.choice(['$signed', ''])}({self.index(signals)}){guard}))",
            lambda: f"{name}[{self.index(signals)} +: {min(width - 7, 4)}]",
            lambda: self.table(signals),
        ]
        return rng.choice(choices)()

    def wire(self, signals):
        rng, width = self.rng, self.rng.randint(8, 18)
        values = [self.expression(signals, depth) for depth in (3, 1, 1)]
        name, select = f"n{len(self.lines)}", self.index(signals)
        declaration = f"{rng.choice(['', 'signed'])} [{width - 1}:0] {name}"
        if rng.random() < 0.7:
            self.lines.append(f"wire {declaration} = {values[0]};")
        else:
            cases = f"3'b1?0: {name} = {values[0]}; 3'b??0, 3'd5: {name} = {values[1]}; default: {name} = {values[2]};"
            self.lines.append(f"reg {declaration}; always @* casez ({select}) {cases} endcase")
        return name, width

    def mixed(self, signals):
        """Return an expression to which each of the signals, and some random logic, contributes."""
        signals = list(signals)
        for _ in range(3):
            signals.append(self.wire(signals))
        return " + ".join(name for name, _ in signals)

    def register(self, signal, statements):
        """Return the signal one cycle later."""
        name = f"r{len(self.lines)}"
        self.lines.append(f"reg {self.rng.choice(['', 'signed'])} [{signal[1] - 1}:0] {name};")
        statements.append((name, signal[0]))
        return name, signal[1]


@dataclass
class RandomPe:
    path: Path
    kind: str
    bits: int
    latency: int
    roles: list
    operands: tuple

    @property
    def keys(self):
        return {
            "pe.verilog": [self.path],
            "pe.top": self.path.stem,
            "pe.ports": {role: role for role in self.roles},
            "pe.latency": self.latency,
            "tree.size": 1 + (self.kind == "block"),
            "accumulator.bits": self.bits,
            "accumulator.overflow": "wrap",
        }


def random_pe(folder, seed, may_be_x=False):
    rng, kind, stem = random.Random(seed), KINDS[seed % len(KINDS)], folder / f"pe{seed}"
    logic, bits, operand_bits = RandomLogic(rng, stem, may_be_x), rng.randint(17, 24), 16 if kind == "block" else 8
    signals, acc, updates = [("a", operand_bits), ("b", operand_bits)], ("acc", bits), []
    has_own_sum, roles = kind in KINDS[4:], ["a", "b", "out"] + ["acc"] * (kind != "multiplier")
    stages = rng.randint(1, 2) if kind == "pipeline" else rng.randint(0, 2) * (has_own_sum or kind == "multiplier")
    for stage in range(stages):
        signals = [logic.register(x, updates) for x in signals + [logic.wire(signals)] * (stage == 0)]
        acc = logic.register(acc, updates) if kind == "pipeline" and rng.random() < 0.5 else acc
    if has_own_sum:
        logic.lines.append(f"reg signed [{bits - 1}:0] sum; assign out = sum;")
        updates.append(("sum", f"load ? acc : {logic.mixed([*signals, ('sum', bits)])}"))
    else:
        logic.lines.append(f"assign out = {logic.mixed(signals + [acc] * ('acc' in roles))};")
    if updates:
        reset = {"sync": "reset", "async": "reset", "active_low": "reset_n", "pipeline": "reset_n"}.get(kind)
        edge = {"async": " or posedge reset", "active_low": " or negedge reset_n"}.get(kind, "")
        enable = "if (enable)" * (rng.random() < 0.6)
        roles += ["clock"] + [reset] * bool(reset) + ["enable"] * bool(enable) + ["load"] * has_own_sum
        cleared = " ".join(f"{name} <= {rng.choice([0, 0, 5])};" for name, _ in updates)
        clearing = f"if ({'!' * (reset == 'reset_n')}{reset}) begin {cleared} end else" if reset else ""
        running = " ".join(f"{name} <= {value};" for name, value in updates)
        clock = rng.choice(["posedge", "posedge", "negedge"])
        logic.lines.append(f"always @({clock} clock{edge}) {clearing} {enable} begin {running} end")
    widths = {"a": operand_bits, "b": operand_bits, "acc": bits, "out": 16 if kind == "multiplier" else bits}
    ports = (
        f"{'output' if role == 'out' else 'input'} "
        + f"{rng.choice(['', 'signed'])} [{widths.get(role, 1) - 1}:0] " * (role in widths)
        + role
        for role in roles
    )
    path = stem.with_suffix(".sv")
    path.write_text("\n".join([f"module {stem.name} ({', '.join(ports)});", *logic.lines, "endmodule\n"]))
    numbers, half = np.random.default_rng(seed), 1 << bits - 1
    a, b = numbers.integers(-128, 128, (ROWS, DEPTH)), numbers.integers(-128, 128, (DEPTH, COLUMNS))
    a[0, 0], b[0, 0], c = -128, -128, numbers.integers(-half, half, (ROWS, COLUMNS))
    return RandomPe(path, kind, bits, stages + has_own_sum, roles, (a, b, c))


def _bench(pe):
    """Drives one PE through its matmul, as the manual says that hwsim does."""
    (a, b, c), size, name, ticks = pe.operands, pe.keys["tree.size"], pe.path.stem, f"repeat ({pe.latency}) tick;"
    lines = [
        f"module bench_{name}; reg clock = 0, reset = 0, enable = 1, load = 0; wire reset_n = !reset;",
        f"reg [{8 * size - 1}:0] a, b; reg signed [{pe.bits - 1}:0] acc;",
        f"wire signed [{15 if pe.kind == 'multiplier' else pe.bits - 1}:0] out;",
        f"{name} pe({', '.join(f'.{role}({role})' for role in pe.roles)});",
        "task tick; begin #1 clock = 1; #1 clock = 0; #1; end endtask initial begin #1;",
    ]
    for row, column in np.ndindex(ROWS, COLUMNS):
        lines.append(f"acc = {c[row, column]}; a = 0; b = 0;")
        if has_own_sum := pe.kind in KINDS[4:]:
            lines.append(f"reset = 1; {ticks} tick; reset = 0; load = 1; {ticks} load = 0;")
        for k in range(0, DEPTH, size):
            left, right = (
                int.from_bytes(x[k : k + size].astype(np.int8).tobytes(), "little") for x in (a[row], b.T[column])
            )
            adding = f"{ticks} #1 acc = out{' + acc' * (pe.kind == 'multiplier')};"
            lines.append(f"a = {left}; b = {right}; {'tick;' if has_own_sum else adding}")
        if has_own_sum:
            lines.append(f"a = 0; b = 0; repeat ({pe.latency - 1}) tick; acc = out;")
        lines.append(f'$display("{name} %0d", acc);')
    return "\n".join([*lines, "end endmodule\n"])


def icarus_results(folder, pes):
    """Return each PE's matmul from one run of Icarus, with NaN for x."""
    (folder / "bench.sv").write_text("".join(map(_bench, pes)))
    sources = ["bench.sv", *(pe.path.name for pe in pes)]
    subprocess.run(["iverilog", "-g2012", "-o", "bench", *sources], cwd=folder, check=True)
    output = subprocess.run(["vvp", "-n", "bench"], cwd=folder, check=True, capture_output=True, text=True).stdout
    results = {pe.path.stem: [] for pe in pes}
    for name, value in map(str.split, output.splitlines()):
        results[name].append(np.nan if value.lower() in "xz" else int(value))
    return [np.reshape(values, (ROWS, COLUMNS)) for values in results.values()]
