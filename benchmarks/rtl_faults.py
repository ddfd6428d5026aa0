"""200 random faults forced into the Verilog example, against hwsim's prediction and the diagnosis of `compare`."""

import tempfile
from pathlib import Path

from benchmarks.tables import print_table
from tests.support.rtl_faults import SITES, trial

COUNT = 200


def main() -> None:
    trials = []
    for number in range(COUNT):
        with tempfile.TemporaryDirectory() as folder:
            trials.append(trial(number, Path(folder)))
    rows = []
    for site in SITES:
        for is_flip in (False, True):
            own = [x for x in trials if (x.fault["site"], x.fault["kind"] == "flip") == (site, is_flip)]
            counts = [len(own), sum(x.is_visible for x in own), sum(not x.is_predicted for x in own)]
            named = [sum(x.fault in x.named for x in own), sum(x.named == [x.fault] for x in own)]
            rows.append(
                [
                    f"{site}, {'a flip' if is_flip else 'stuck'}",
                    *map(str, counts),
                    *("" if is_flip else str(n) for n in named),
                ]
            )
    print_table(["Forced fault", "Faults", "Change a sum", "Mispredicted", "Named by `compare`", "And no other"], rows)


if __name__ == "__main__":
    main()
