"""The peak memory of `hwsim run` on ViT-B, from loading the model to the report, for few and many photos."""

from benchmarks.common import VIT, photos_folder
from benchmarks.processes import HWSIM, timed
from benchmarks.tables import print_table


def main() -> None:
    folder, rows = photos_folder(__doc__), []
    for limit in (32, 400):
        options = ["--data", str(folder / "eval"), "--calibration", str(folder / "calibration"), "--limit", str(limit)]
        rows.append([str(limit), f"{timed([*HWSIM, 'run', VIT, *options]).peak_bytes / 1e9:.2f}"])
    print_table(["photos", "peak GB"], rows)


if __name__ == "__main__":
    main()
