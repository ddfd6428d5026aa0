"""ResNet-18 with one permanent fault, and a campaign of single flips, each against the sound network."""

import time
from functools import partial
from pathlib import Path

import hwsim
from benchmarks.common import median_seconds, open_photos, photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.explore.faults import campaign
from hwsim.models.sources import load_model

BATCH, ROUNDS = 16, 9
STUCK = [
    *(("ws", site, bit) for site, bit in (("input", 5), ("weight", 5), ("product", 13), ("accumulator", 13))),
    ("ws", "accumulator", 31),
    ("os", "accumulator", 13),
]


def main(folder: Path) -> None:
    hwsim.set_threads(1)
    model = load_model(RESNET)
    calibration, data = open_photos(folder, model)
    sim, (images, _) = (
        hwsim.compile(model.module, "int8", calibration.take(BATCH).batches(BATCH)),
        next(data.batches(BATCH)),
    )

    rows = []
    for dataflow, site, bit in STUCK:
        sound = sim.on({"array.dataflow": dataflow})
        faulty = sound.on({"faults": [{"site": site, "pe": [3, 2], "bit": bit, "kind": "stuck_0"}]})
        times = [median_seconds([partial(sound, x), partial(faulty, x)], ROUNDS) for x in (images, images[:1])]
        rows.append([f"{site}, bit {bit}", f"`{dataflow}`", *(f"{after / before:.2f}" for before, after in times)])
    print_table(["Stuck at 0 in PE (3, 2)", "Dataflow", "Times the sound run, 16 photos", "1 photo"], rows)

    rows = []
    for name, sites in (
        ("a PE's registers", []),
        ("`weight_memory`", ["weight_memory"]),
        ("`activation_memory`", ["activation_memory"]),
    ):
        campaign(sim, data.take(1), sites=sites, most=64, rates=())
        began = time.perf_counter()
        found = campaign(sim, data.take(BATCH), sites=sites, margin=0.02, rates=())
        each, [sound_seconds] = (
            (time.perf_counter() - began) / len(found.faults),
            median_seconds([partial(sim, images[:1])], 31),
        )
        shares = [f"{found.shares[key]['share']:.1%}" for key in ("masked", "answer")]
        rows.append([name, f"{len(found.faults):,}", *shares, f"{1e3 * each:.1f}", f"{each / sound_seconds:.2f}"])
    print_table(["Single flips in", "Faults", "Masked", "Change the answer", "ms each", "Of one sound inference"], rows)


if __name__ == "__main__":
    main(photos_folder(__doc__))
