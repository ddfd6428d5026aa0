import csv
import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.errors import FileError, HwsimError, HwsimWarning, SpecError
from hwsim.explore.faults import campaign
from hwsim.explore.grid import Grid
from hwsim.explore.pareto import on_front
from hwsim.explore.shards import evaluate_in_shards
from hwsim.explore.store import Store
from hwsim.explore.sweep import Sweep, sweep
from hwsim.explore.sweep import points as sweep_points
from hwsim.explore.sweep import programs as sweep_programs
from hwsim.frontend import capture
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import evaluate
from hwsim.models.metrics import METRICS
from hwsim.models.perplexity import perplexity
from hwsim.models.task import task_for
from hwsim.progress import silently
from hwsim.spec import load_spec
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*biases do not fit")

SAMPLE = ROOT / "tests/samples/sweep-v1"
INPUTS = np.maximum(np.random.default_rng(0).normal(size=(40, 24)), 0).astype(np.float32)
DATA = Dataset.from_arrays(INPUTS, np.arange(40) % 4)
WIDTHS = {"accumulator.bits": range(12, 24)}
MIXED = {"accumulator.bits": [13, 32], "weights.format": ["int4", "int8"]}


def tiny(activation=nn.ReLU):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(24, 16), activation(), nn.Linear(16, 4)).eval()


@cache
def program(preset="int8"):
    return hwsim.compile(tiny(), preset, [INPUTS[:8]])


def swept(vary, preset="int8", **options):
    return sweep(tiny(), preset, vary, DATA, [INPUTS[:8]], **options)


def bits(document):
    """Without the times, and the SQNR that a sweep does not measure."""
    if isinstance(document, dict):
        return {key: bits(x) for key, x in document.items() if key not in ("seconds", "sqnr_db")}
    return [bits(x) for x in document] if isinstance(document, list) else document


def after_points(count, action):
    @contextmanager
    def progress(activity, total):
        done = iter(range(1, total + 1))
        yield lambda _: action() if activity.startswith("Sweeping") and next(done) == count else None

    return progress


@pytest.fixture(scope="module", autouse=True)
def one_export_of_each_tiny_model():
    export, known = capture._network, {}

    def network_of(module, call, *options):
        if type(module) is not nn.Sequential:
            return export(module, call, *options)
        key = repr(module), *(x.numpy().tobytes() for x in module.state_dict().values())
        if key not in known:
            known[key] = export(module, call, *options)
        return known[key].copy()[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "_network", network_of)
        yield


@pytest.fixture
def calls(monkeypatch):
    def counted(module, name):
        seen, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: seen.append(args) or function(*args))
        return seen

    return counted


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program().save("tiny.hwsim")
    np.save("inputs.npy", INPUTS)
    return "sweep tiny.hwsim --data inputs.npy"


def test_values_are_lists_and_ranges():
    grid = Grid.parse(["accumulator.bits=12..16:2,016,32", "layers.0.weights.format=int4", "adc.bits=none"])
    assert list(grid.values.values()) == [[12, 14, 16, 32], ["int4"], [None]]
    assert Grid.parse(["reads.noise=0.5,1e-2"]).points() == [{"reads.noise": 0.5}, {"reads.noise": 0.01}]


def test_values_from_python_are_checked():
    with pytest.raises(SpecError, match="list of values"):
        Grid({"seed": 3})
    assert json.dumps(Grid({"seed": np.arange(2)}).points()) == '[{"seed": 0}, {"seed": 1}]'


@pytest.mark.parametrize(
    ("preset", "vary", "methods", "programs"),
    [
        ("int8", MIXED | {"array.rows": [4, 16]}, [], 2),
        ("sram-imc", {"adc.bits": [3, 6], "seed": [0, 1]}, [], 1),
        ("int8", {"weights.format": ["int3", "int4"]}, ["gptq"], 0),
    ],
)
def test_each_point_is_a_run_of_its_own_and_the_work_is_shared(preset, vary, methods, programs, calls):
    lowered, in_float = calls(sweep_programs, "simulation"), calls(sweep_points, "float_results")
    points = swept(vary, preset, methods=methods).points
    assert (len(lowered), len(in_float)) == (programs, 1)
    assert len({point["output_sha256"] for point in points}) >= min(len(points), 4)
    for point in points[1::2][-2:]:
        sim = hwsim.compile(tiny(), hwsim.accelerator(preset, point["settings"]), [INPUTS[:8]], methods=methods)
        expected = evaluate(sim, DATA, tiny()).to_dict() | {"spec": sim.program.spec.to_dict()}
        assert bits({key: point[key] for key in expected}) == bits(expected)


def test_a_language_model_is_judged_by_perplexity(calls):
    from tests.frontend.test_language import model_of

    model, ids = model_of("no cache"), np.arange(16).reshape(2, 8)
    windows, simulated = Dataset.from_arrays(ids), calls(sweep_points, "evaluate")
    result = sweep(model, "int8-llm", {"accumulator.bits": [12, 32]}, windows, [ids])
    expected = perplexity(simulated[-1][0], windows, model)
    assert result.objectives[0] == "perplexity"
    assert result.float_model["perplexity"] == pytest.approx(expected.float_model.perplexity)
    assert [point["output_sha256"] == expected.output_sha256 for point in result.points] == [False, True]


def test_results_are_keyed_by_model_data_spec_and_version(tmp_path, monkeypatch):
    def reused(model=None, chip="int8", data=DATA, calibration=INPUTS[:8], **options):
        return sweep(model or tiny(), chip, {}, data, [calibration], store=tmp_path, **options).reused

    assert [reused(), reused(name="renamed", batch_size=5)] == [0, 1]
    other_weights = tiny()
    other_weights[2].weight.data[0, 0] += 1
    assert not reused(other_weights)
    assert not reused(tiny(nn.Tanh))
    assert not reused(data=Dataset.from_arrays(INPUTS, DATA.labels[::-1]))
    assert not reused(calibration=INPUTS[8:16])
    assert not reused(chip="nvdla")
    assert not reused(methods=["gptq"])
    monkeypatch.setattr("hwsim.explore.sweep.__version__", "99")
    assert not reused()
    monkeypatch.setattr("hwsim.explore.sweep.code_hash", lambda: "corrected")
    assert not reused()


@pytest.mark.parametrize("mixes_samples", [True, False])
def test_a_resumed_sweep_equals_a_fresh_one_at_another_batch_size(mixes_samples, tmp_path):
    model = nn.Sequential(*tiny(), nn.BatchNorm1d(4, track_running_stats=False)) if mixes_samples else tiny()
    data = DATA if mixes_samples else Dataset.from_arrays(INPUTS)

    def points(widths, **options):
        result = sweep(model, "int8", {"accumulator.bits": widths}, data, [INPUTS[:8]], **options)
        return result.reused, [(x["output_sha256"], x["agreement"], x["sqnr_db"], x["r2"]) for x in result.points]

    points([16], store=tmp_path, batch_size=20)
    assert points([16], store=tmp_path, batch_size=4)[0] == 0
    assert points([16, 24], store=tmp_path, batch_size=4) == (1, points([16, 24], batch_size=4)[1])


def test_a_plug_in_is_keyed_by_its_code_and_what_that_uses(tmp_path, monkeypatch):
    monkeypatch.setattr("hwsim.spec.analog._registered", {})
    monkeypatch.setitem(sys.modules, "lab", lab := ModuleType("lab"))
    source = (
        "import hwsim, lab\n@hwsim.register_device\nclass Lab(hwsim.Device):\n    name = 'lab'\n"
        "    def programming_error(self, cells, target, normal):\n        return {} * lab.SIGMA * normal('p')"
    )

    def point(factor, sigma):
        lab.SIGMA = sigma
        exec(source.format(factor), {"__name__": "notebook"})
        result = sweep(program("pcm"), None, {"cells.model": ["lab"]}, DATA, store=tmp_path)
        return result.reused, result.points[0]["output_sha256"]

    reused, hashes = zip(point(1, 1.0), point(1, 1.0), point(2, 1.0), point(1, 3.0), strict=True)
    assert (reused, len(set(hashes))) == ((0, 1, 0, 0), 3)


def test_a_plug_in_format_and_a_method_keep_their_keys_as_they_are_used(tmp_path):
    hwsim.load_plugin(ROOT / "examples/my6.py")
    vary = {"weights.format": ["my6", "my6_blocks"]}
    results = [swept(vary, "fake-quant", methods=["bias_correction"], store=tmp_path) for _ in range(2)]
    assert [(result.reused, result.failed) for result in results] == [(0, []), (2, [])]


def test_substituted_outputs_are_part_of_the_key(tmp_path):
    data, zeros = DATA.take(1), np.zeros((1, 16), np.int64)
    sims = program(), program().substituting({"0": {0: zeros}}), program().substituting({"0": {0: zeros + 9}})
    assert [sweep(sim, None, {}, data, store=tmp_path).reused for sim in (*sims, sims[1])] == [0, 0, 0, 1]


def test_a_point_does_not_depend_on_the_seed_that_was_compiled_first():
    random = {"layers.0.array.compute": "digital", "layers.0.requantize.rounding": "stochastic"}
    overrides = random | {"adc.range": "calibrated", "adc.bits": 4}
    both, alone = (swept({"seed": seeds}, "sram-imc", overrides=overrides).points[-1] for seeds in ([0, 1], [1]))
    assert bits(both) == bits(alone)


def test_a_sweep_with_a_failed_point_ends_with_status_1_and_keeps_its_results(saved, hwsim_cli):
    done = hwsim_cli(f"{saved} --set accumulator.overflow=error --vary accumulator.bits=8,32 --csv points.csv --json")
    assert (done.status, len(json.loads(done.out)["points"])) == (1, 2)
    assert Path("points.csv").read_text().count("\n") == 3


def test_a_killed_sweep_resumes_without_repeating_a_point(tmp_path, calls):
    script = (
        "import os, signal, sys; from tests.explore.test_sweep import *\n"
        "swept(WIDTHS, store=sys.argv[1], progress=after_points(5, lambda: os.kill(os.getpid(), signal.SIGKILL)))"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    simulated, in_float = calls(sweep_points, "evaluate"), calls(sweep_points, "float_results")
    resumed = swept(WIDTHS, store=tmp_path)
    assert [sim.program.spec.accumulator.bits for sim, *_ in simulated] == list(range(17, 24))
    assert (resumed.reused, len(in_float)) == (5, 1)
    assert bits(resumed.points) == bits(swept(WIDTHS).points)


def test_failing_points_are_recorded_and_the_rest_go_on(tmp_path):
    vary = {"weights.format": ["int8", "int4", "nonsense"], "accumulator.bits": [8, 32]}
    result = sweep(program().on({"accumulator.overflow": "error"}), None, vary, DATA, store=tmp_path)
    overflow, fine, recoded, _, unknown, _ = (point["error"] for point in result.points)
    assert "overflow" in overflow
    assert (fine, result.front) == (None, [result.points[1]])
    assert "compile the model again" in recoded
    assert "unknown format" in unknown
    assert overflow in [json.loads(file.read_text())["point"]["error"] for file in tmp_path.glob("point-*")]


def test_the_front_judges_a_design_by_the_mean_of_its_seeds():
    scores = {(4, 0): 0.9, (4, 1): 0.5, (5, 0): 0.8, (5, 1): 0.8, (6, 0): 0.95, (6, 1): 0.6}
    points = [
        {"settings": {"adc.bits": adc, "seed": seed}, "error": None, "simulated": {"top1": x, "perplexity": x}}
        for (adc, seed), x in scores.items()
    ]
    assert on_front(points, "top1", ["adc.bits"]) == [True] * 4 + [False] * 2
    assert on_front(points, "perplexity", ["adc.bits"], float) == [True] * 2 + [False] * 4


def test_the_command(tmp_path, monkeypatch, hwsim_cli):
    monkeypatch.chdir(tmp_path)
    common = "digits-resnet --limit 20 --calibration-limit 8"
    line = f"sweep {common} --vary accumulator.bits=16,24,32 --out store"
    found = json.loads(hwsim_cli(f"{line} --json --csv points.csv").out)
    assert found["objectives"] == ["top1", "accumulator_bits", "weight_bits", "cycles"]
    assert [point["pareto"] for point in found["points"]] == [True, True, False]
    alone = json.loads(hwsim_cli(f"run {common} --set accumulator.bits=16 --json").out)
    for key in ("float", "simulated", "agreement", "output_sha256", "overflows", "spec"):
        assert bits(found["points"][0][key]) == bits(alone[key])
    rows = list(csv.DictReader(Path("points.csv").read_text().splitlines()))
    assert [row["output_sha256"] for row in rows] == [point["output_sha256"] for point in found["points"]]
    again = hwsim_cli(f"{line} --minimize overflows").out
    assert "3 of 3 points were in the store" in again
    assert [row.split()[0] for row in again.splitlines() if row.endswith("*")] == ["24", "32"]


def test_the_report(saved, hwsim_cli):
    assert hwsim_cli(f"{saved} --vary hw=int8 --vary accumulator.bits=16,32 --report page.html").status == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "accumulator.bits" in page
    assert load_spec("int8").description in page


def test_presets_and_files_are_varied_with_the_other_keys(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("base: int8\nweights.format: int4")
    vary, options = {"hw": ["gemmini-*", mine], "accumulator.bits": "14,32"}, {"store": tmp_path / "store"}
    options["overrides"] = {"partial.overflow": "error"}  # It acts only on the presets, which is enough.
    result = swept(vary, None, **options)
    assert [point["settings"]["hw"] for point in result.points[::2]] == ["gemmini-os", "gemmini-ws", str(mine)]
    for point in result.points[1::3]:
        alone = swept(
            {},
            hwsim.Accelerator(
                load_spec(point["settings"]["hw"]).updated(
                    options["overrides"] | {"accumulator.bits": point["settings"]["accumulator.bits"]}
                )
            ),
        )
        assert [point[key] for key in ("spec", "output_sha256")] == [
            alone.points[0][key] for key in ("spec", "output_sha256")
        ]
    mine.write_text("base: int8\nweights.format: int5")
    assert swept(vary, None, **options).reused == 4
    with pytest.raises(SpecError, match=r"partial\.overflow does nothing"):
        swept({"hw": ["int8", mine]}, None, **options)
    with pytest.raises(HwsimError, match="chip must be None"):
        swept(vary, "int8")


def test_names_stay_text(tmp_path):
    result = sweep(program(), None, {"weights.format": ["int8", "@SUM(1)", "<b>[red]"]}, DATA, name="=1+1")
    result.save_csv(tmp_path / "points.csv")
    rows = list(csv.reader((tmp_path / "points.csv").read_text().splitlines()))
    assert rows[2][:2] == ["'=1+1", "'@SUM(1)"]
    assert "<b>" not in result._repr_html_()
    assert "\n<b>[red] " in repr(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary seed=0..99999999999999", "limit of 10,000"),
        ("--vary seed=1..101 --vary array.rows=1..100", "10,100 points"),
        ("--vary acumulator.bits=12,16", "did you mean 'accumulator.bits'"),
        ("--vary layers.0.bogus=1", "with a known KEY"),
        ("--vary accumulator.bits=24..12", "is empty"),
        ("--vary hw=int8,h100-fp61", "did you mean 'h100-fp16'"),
        ("--vary hw=tpu*", "no preset matches"),
        ("--vary hw=int8,lost.yaml", "lost.yaml"),
        ("--vary hw=int8 --hw fp16", "--hw contradicts --vary hw"),
        ("--vary seed=1 --vary seed=2", "varied twice"),
        ("--vary weights.format=nonsense", "unknown format"),
        ("--vary weights.format=int4", "every point failed"),
        ("--minimize cycle", "did you mean 'cycles'"),
        ("--shards 2", "belongs to --scheduler"),
        ("--scheduler=", "a scheduler is an address"),
        ("--out .", "no sweep's store"),
        ("--csv missing/points.csv", "folder that exists"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, saved, hwsim_cli):
    result = hwsim_cli(f"{saved} {arguments}")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_an_unreachable_scheduler(saved, hwsim_cli, monkeypatch):
    monkeypatch.setattr("hwsim.explore.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = hwsim_cli(f"{saved} --scheduler tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "cannot reach a Dask scheduler" in result.err


def test_a_full_disk_stops_the_sweep_and_spoils_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = after_points(2, lambda: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(FileError, match="No space left"):
        sweep(program(), None, WIDTHS, DATA, store=tmp_path, progress=fill)
    monkeypatch.undo()
    assert len(list(tmp_path.iterdir())) == 3
    next(tmp_path.glob("point-*")).write_text('{"key": ')
    with pytest.warns(HwsimWarning, match="damaged"):
        assert sweep(program(), None, WIDTHS, DATA, store=tmp_path).reused == 1


def test_a_store_of_version_1_is_read_and_a_later_one_refused(tmp_path):
    store = Store(shutil.copytree(SAMPLE, tmp_path / "store"))
    [point] = (store.get(file.stem.removeprefix("point-")) for file in SAMPLE.glob("point-*"))
    measurement = sweep_points.Bench(task_for(program().program, DATA), 16).with_float(tiny(), program(), silently)
    fresh = measurement.of(program().on({"accumulator.bits": 16}))
    [design] = sweep(program(), None, {"accumulator.bits": [16]}, DATA).points
    assert point["cost_figures"].keys() <= design["cost_figures"].keys()
    assert point["agreement"] == pytest.approx(fresh["agreement"], abs=0.1)
    points = [point | {"settings": {}, "pareto": True}]
    assert point["output_sha256"] in repr(Sweep("tiny", [], METRICS["top1"], ["cycles"], point["float"], points, 1))
    (store.path / "store.json").write_text('{"kind": "hwsim sweep", "version": 2}')
    with pytest.raises(FileError, match="of version 2"):
        Store(store.path)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A scheduler, and two worker processes that nothing restarts."""
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--nthreads=1", "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        command += [f"--local-directory={tmp_path_factory.mktemp('dask')}"]
        wide = os.environ | {"NUMBA_NUM_THREADS": "4"}
        workers = [subprocess.Popen(command, cwd=ROOT, env=wide, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            yield client
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_sweep_on_dask_gives_the_bits_of_a_local_one(dask, shards, calls):
    from hwsim.explore.cluster import Cluster

    vary, sent = MIXED | {"accumulator.overflow": ["wrap", "error"]}, calls(Cluster, "share")
    found = swept(vary, scheduler=dask.scheduler.address, shards=shards)
    local = swept(vary)
    assert bits(found.to_dict()) == bits(local.to_dict())
    assert 0 < len(found.failed) < len(found.points)
    assert sum(isinstance(thing, hwsim.Simulation) for _, thing in sent) == 2
    assert not any(dask.run(lambda dask_worker: [x for x in dask_worker.plugins if "hwsim" in x]).values())
    assert set(dask.run(hwsim.get_threads).values()) == {1}


def test_a_campaign_of_faults_on_dask_equals_a_local_one(dask):
    options = {"sites": ["sum", "weight_memory"], "permanent": True, "most": 8, "rates": [0.01]}
    here, there = (campaign(program("int8"), DATA.take(4), scheduler=x, **options) for x in (None, dask))
    assert there.to_dict() == here.to_dict()
    assert (len(here.faults), here.is_precise) == (8, False)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("int8", {"accumulator.bits": 13, "sparsity.skip": "both"}), ("sram-imc", {"adc.bits": 4})],
)
def test_shards_give_the_hash_and_the_counts_of_the_whole(dask, preset, changes):
    sim = program(preset).on(changes)
    found = evaluate_in_shards(sim, DATA, dask, 3, tiny(), batch_size=7)
    assert bits(found.to_dict()) == bits(evaluate(sim, DATA, tiny(), batch_size=7).to_dict())


def test_shards_give_the_sqnr_of_the_whole(dask):
    data = Dataset.from_arrays(INPUTS)
    found, whole = evaluate_in_shards(program(), data, dask, 3, tiny(), 7), evaluate(program(), data, tiny(), 7)
    assert (found.sqnr_db, found.r2) == (whole.sqnr_db, whole.r2)
    assert found.r2 > 0.9


def test_a_plug_in_format_travels_with_the_program(dask):
    hwsim.load_plugin(ROOT / "examples/my6.py")
    vary = {"weights.format": ["my6"]}
    found = swept(vary, scheduler=dask)
    assert not found.failed
    assert bits(found.points) == bits(swept(vary).points)


def test_a_shard_that_fails_is_an_error(dask):
    with pytest.raises(HwsimError, match="overflow"):
        evaluate_in_shards(program().on({"accumulator.bits": 8, "accumulator.overflow": "error"}), DATA, dask, 2)


def test_a_worker_is_killed_midway(dask):
    address, pid = next(iter(dask.run(os.getpid).items()))
    lost, finished = [], threading.Event()

    def kill_once_it_has_work():
        for _ in range(40):
            if lost or finished.wait(0.05):
                break
            lost.extend(dask.processing()[address])
        # With no task, it was stopped holding a result that the sweep now waits for.
        lost.extend(() if lost else dask.has_what()[address])
        os.kill(pid, signal.SIGKILL)

    killer = threading.Thread(target=kill_once_it_has_work)
    # Stopped first, or it would finish each of these small tasks before the signal came.
    stop = after_points(1, lambda: (os.kill(pid, signal.SIGSTOP), killer.start()))
    try:
        found = sweep(program(), None, WIDTHS, DATA, scheduler=dask, progress=stop)
    finally:
        finished.set()
    killer.join()
    assert lost
    assert bits(found.to_dict()) == bits(sweep(program(), None, WIDTHS, DATA).to_dict())


def test_an_edited_multiplier_table_is_another_point(tmp_path):
    codes, hashes = np.arange(256).astype(np.int8).astype(int), set()
    for step in (1, 2048):
        np.save(tmp_path / "table.npy", np.outer(codes, codes) // step * step)
        overrides = {"product.multiplier": str(tmp_path / "table.npy")}
        result = swept({"accumulator.bits": [24]}, overrides=overrides, store=tmp_path / "store")
        hashes.add(result.points[0]["output_sha256"])
    assert (len(hashes), result.reused) == (2, 0)


def test_overrides_apply_together_with_a_points_values_and_a_varied_size_is_a_cost():
    result = swept({"partial.bits": [24, 30]}, overrides={"partial.overflow": "wrap"})
    assert [(x["spec"]["partial"]["overflow"], x["pareto"]) for x in result.points] == [("wrap", True), ("wrap", False)]


def test_a_varied_key_that_rules_override_everywhere_is_refused():
    vary, first = {"accumulator.bits": [12, 20]}, {"layers.0.accumulator.bits": 18}
    assert len({point["output_sha256"] for point in swept(vary, overrides=first).points}) == 2
    with pytest.raises(SpecError, match="rules override it everywhere"):
        swept(vary, overrides=first | {"layers.2.accumulator.bits": 18})


def test_a_design_that_fails_on_one_chip_is_off_the_front():
    points = [
        {
            "settings": {"bits": bits, "seed": seed},
            "error": "overflow" if (bits, seed) == (16, 1) else None,
            "top1": 0.9,
        }
        for bits in (16, 17)
        for seed in (0, 1)
    ]
    assert on_front(points, "top1", ["bits"]) == [False, False, True, True]


def test_an_output_never_replaces_an_input_or_another_output(hwsim_cli, tmp_path):
    (data := tmp_path / "data.csv").write_text("kept")
    assert "would replace an input" in hwsim_cli(f"sweep digits-resnet --data {data} --csv {data}").err
    assert (
        "would replace --out" in hwsim_cli(f"size digits-resnet --out {tmp_path}/a.html --report {tmp_path}/a.html").err
    )
