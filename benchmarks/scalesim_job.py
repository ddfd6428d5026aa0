"""One layer on SCALE-Sim 3, which needs a Python of its own with numpy below 2.3. It prints its counts as JSON."""

import configparser
import csv
import json
import sys
import tempfile
from pathlib import Path


def counts(layer: list[int], dataflow: str, kib: int, side: int, bandwidth: int, mode: str) -> dict[str, int]:
    from scalesim.scale_sim import scalesim

    banks = {"CustomLayout": False, "SRAMBankBandwidth": bandwidth, "SRAMBankNum": 1, "SRAMBankPort": 2}
    array = {"ArrayHeight": side, "ArrayWidth": side, "Dataflow": dataflow, "Bandwidth": bandwidth, "MemoryBanks": 1}
    for number, operand in enumerate(("Ifmap", "Filter", "Ofmap")):
        array |= {f"{operand}SramSzkB": kib, f"{operand}Offset": number * 10_000_000}
    config = configparser.ConfigParser()
    config["general"] = {"run_name": "run"}
    config["architecture_presets"] = array | {"ReadRequestBuffer": 32, "WriteRequestBuffer": 32}
    config["layout"] = {operand + key: value for operand in ("Ifmap", "Filter") for key, value in banks.items()}
    config["sparsity"] = {"SparsitySupport": False}
    config["run_presets"] = {"InterfaceBandwidth": mode, "UseRamulatorTrace": False}
    with tempfile.TemporaryDirectory() as name:
        paths = {key: Path(name, key) for key in ("config", "topology", "layout")}
        with paths["config"].open("w") as file:
            config.write(file)
        paths["topology"].write_text(f"heading,\nlayer,{','.join(map(str, layer))},\n")
        paths["layout"].write_text(f"heading,\nlayer,{'1,' * 20}\n")
        scalesim(save_disk_space=True, verbose=False, **{key: str(x) for key, x in paths.items()}).run_scale(name)
        found = {}
        for report in ("COMPUTE_REPORT", "DETAILED_ACCESS_REPORT"):
            found |= next(
                csv.DictReader(Path(name, "run", f"{report}.csv").read_text().splitlines(), skipinitialspace=True)
            )
    columns = {"cycles": "Total Cycles (incl. prefetch)", "stalls": "Stall Cycles", "inputs": "DRAM IFMAP Reads"}
    columns |= {"weights": "DRAM Filter Reads", "outputs": "DRAM OFMAP Writes"}
    return {key: int(float(found[column])) for key, column in columns.items()}


if __name__ == "__main__":
    print(json.dumps(counts(*json.loads(sys.argv[1]))))
