"""Reports hold the right numbers, load nothing, and keep names as text."""

import base64
import copy
import json
import shlex
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from scipy.special import ndtr

import hwsim
from hwsim.errors import FileError
from hwsim.explore.costs import costs
from hwsim.explore.reports import run, size, sweep, write_report
from hwsim.models.evaluate import Evaluation
from hwsim.models.scoring import Score
from hwsim.verify.comparison import compare
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.fitting import fit
from hwsim.verify.vectors import Signal, Workload
from hwsim.verify.words import Word
from tests.verify.test_fit import bench, saved

NAME = '<script>x("$\\frac$")</script>&'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts, self.plots = set(), [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "img":
            self.plots.append(list(ElementTree.fromstring(base64.b64decode(self.links[-1].split(",")[1])).itertext()))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)

    def after(self, text):
        return self.texts[len(self.texts) - self.texts[::-1].index(text)]


def opened(path):
    page = Page(path.read_text("utf-8"))
    assert "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    return page


def drawn(plot):
    plot.draw(figure := Figure())
    return figure.axes[0]


@pytest.fixture(scope="module")
def sim():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 2), torch.nn.Linear(2, 2)), torch.randn(8, 64)
    made = hwsim.compile(model, hwsim.accelerator("int8", {"accumulator.bits": 20}), calibration=[x])
    made(x)
    return made


@pytest.fixture
def document(sim):
    found = sim.report().to_dict() | {"model": NAME, "spec": sim.program.spec.to_dict()}
    found["layers"][0]["name"], found["layers"][1]["name"] = NAME, "层\x00\udc80"
    return found | {"simulated": {"top1": 0.75}, "float": None}


def test_a_page_has_the_spec_and_the_command_and_keeps_names_as_text(document, sim, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/hwsim", "run", "it's; a model.py", NAME])
    write_report(tmp_path / "run.html", "run", document)
    page = opened(tmp_path / "run.html")
    assert page.after("simulated top-1") == "75.00%"
    assert {NAME, "层\ufffd\ufffd"} <= set(page.texts) & set(page.plots[0])
    assert shlex.split(page.after("To repeat it")) == ["hwsim", *sys.argv[1:]]
    assert hwsim.accelerator(yaml.safe_load(page.after("Spec"))).spec == sim.program.spec


def test_headroom_sets_the_layers_that_overflow_apart(document):
    first, second = document["layers"]
    first |= {"proven_bits": 21, "observed_bits": 18, "overflows": 3}
    second |= {"proven_bits": 17, "observed_bits": 15, "overflows": 0}
    bars = drawn(run.content_of(document).plots[0]).containers
    widths = {group.get_label(): [bar.get_width() for bar in group] for group in bars}
    assert widths == {"proven safe": [21, 17], "needed": [15], "needed, and overflowed": [18]}


@pytest.mark.parametrize(("suffix", "start"), [("PNG", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_each_plot_gets_a_file(document, tmp_path, suffix, start):
    document["layers"][0]["sqnr_db"] = 30.0
    files = write_report(tmp_path / f"a.{suffix}", "run", document)
    assert [file.name for file in files] == [f"a.{suffix}", f"a-sqnr.{suffix}"]
    assert all(file.read_bytes().startswith(start) for file in files)


def test_a_full_disk_leaves_the_old_report(document, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(FileError, match="No space left"):
        write_report(path, "run", document)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "why"), [("a.txt", "ends in .html"), ("none/a.html", "no folder"), ("a.html", '".[report]"')]
)
def test_a_report_that_cannot_be_written_is_refused_first(hwsim_cli, tmp_path, monkeypatch, name, why):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    done = hwsim_cli(f"fit absent.csv --report {tmp_path / name}")
    assert (done.status, done.err.count("\n"), why in done.err) == (2, 1, True)


def test_a_notebook_gets_a_table(sim):
    assert "<td" in Evaluation(1, None, Score(0.5, 1), None, "", sim.report())._repr_html_().partition("50.00%")[2]
    report = copy.deepcopy(sim.report())
    object.__setattr__(report.layers[0], "name", "<b>$x$")
    page = Page(report._repr_html_())
    assert ("table" in page.tags, "b" in page.tags) == (True, False)
    assert "".join(page.texts).count("<b>$x$1×64×2128") == 1
    assert not any(text.count("$") > 1 for text in page.texts)


def test_sizes_are_drawn_by_layer(document, tmp_path):
    half = {"samples": 50, "baseline": 0.9, "sized": 0.88, "lost": 1}
    found = {"what": "accumulator", "budget": 2.0, "metric": "top1", "holds": False, "spec": document["spec"]}
    found |= {"search": half, "held_out": half | {"sized": 0.8}}
    found["layers"] = [{"name": NAME, "given": 32, "proven": 21, "observed": 18, "chosen": 16}]
    write_report(tmp_path / "size.html", "size", found)
    page = opened(tmp_path / "size.html")
    assert (page.after("searched top-1"), page.after("held-out top-1")) == ("88.00%", "80.00%")
    axes = drawn(size.content_of(found).plots[0])
    assert ([bar.get_width() for bar in axes.patches], list(axes.lines[0].get_xdata())) == ([21, 16], [18])


@pytest.mark.parametrize(("dataflow", "pe"), [("os", (3, 2)), ("ws", (0, 2)), ("is", (0, 1))])
def test_mismatches_are_counted_by_pe(hwsim_cli, tmp_path, dataflow, pe):
    a, b = (np.random.default_rng(0).integers(-128, 128, shape) for shape in ((1, 20, 5), (1, 5, 18)))
    spec = hwsim.accelerator("int8", {"array.rows": 4, "array.cols": 6, "array.dataflow": dataflow}).spec
    workload = Workload("fc", spec, {"inputs": Signal(a, Word(8)), "weights": Signal(b, Word(8))}).solved()
    golden, sums = write_export(tmp_path / "golden", [workload], Layout()).root, (a @ b)[0]
    sums[7, 2] += 1
    sums[19, 14] += 1
    np.save(tmp_path / "fc_accumulators.npy", sums)
    [pes] = compare(golden, tmp_path, explain=False).to_dict()["pe_maps"]
    assert (pes["counts"][pe[0]][pe[1]], np.sum(pes["counts"]), pes["rows"], pes["cols"]) == (2, 2, 4, 6)
    if dataflow == "os":
        done = hwsim_cli(f"compare {golden} {tmp_path} --no-explain --report {tmp_path}/a.html")
        assert done.status == 1
        assert "array column" in opened(tmp_path / "a.html").plots[0]


def test_the_transfer_curve_is_the_mean_code(hwsim_cli, tmp_path):
    log = saved(tmp_path / "log.csv", bench(np.random.default_rng(0), 100, gain=1.2, offset=3, sigma=4))
    done = hwsim_cli(f"fit {log} --hw xnor-sram --json --report {tmp_path}/fit.html")
    [curve] = json.loads(done.out)["transfer"]
    true = ndtr((1.2 * np.array(curve["ideal"])[:, None] + 3 - np.arange(-54, 55, 12)) / 4).sum(axis=1)
    assert np.abs(curve["fitted"] - true).max() < 0.04 < np.abs(curve["measured"] - true).max() < 0.2
    assert {"measured", "fitted"} <= set(opened(tmp_path / "fit.html").plots[0])


def test_cells_are_drawn_against_time(tmp_path):
    time, target = np.repeat([1.0, 100.0], 80), np.tile([5.0, 20.0], 80)
    now = target - np.log10(time) + np.random.default_rng(0).normal(0, 0.1, 160)
    found = fit({"time": time, "target": target, "conductance": now}, "rram")
    write_report(tmp_path / "cells.html", "fit", found.to_dict())
    assert {"5 µS", "20 µS", "100"} <= set(opened(tmp_path / "cells.html").plots[0])


def test_a_sweep_is_drawn_by_the_means_of_its_seeds(document, tmp_path):
    scores = {(16, 0): 0.2, (16, 1): 0.4, (18, 0): 0.9, (18, 1): 0.7, (20, 0): 0.5, (20, 1): 0.9}
    points = [
        {"settings": {"accumulator.bits": bits, "seed": seed}, "pareto": bits < 20, "error": None}
        | {"simulated": {"top1": top1}, "cost_figures": {"accumulator_bits": bits, "cycles": 7}}
        | {"spec": document["spec"]}
        for (bits, seed), top1 in scores.items()
    ]
    points.append({"settings": {"accumulator.bits": 0, "seed": 0}, "pareto": False, "error": NAME})
    found = {"model": "m", "varied": ["accumulator.bits", "seed"], "float": {"top1": 0.95}, "points": points}
    found["objectives"] = ["top1", "accumulator_bits", "cycles"]
    by_bits, _, front = sweep.content_of(found).plots
    assert drawn(by_bits).lines[1].get_xydata() == pytest.approx(np.array([[16, 0.3], [18, 0.8], [20, 0.7]]))
    beaten, kept, steps, _ = (list(line.get_xdata()) for line in drawn(front).lines)
    assert (beaten, kept, steps) == ([20], [16, 18], [16, 18, 20])
    write_report(tmp_path / "sweep.html", "sweep", found)
    page = opened(tmp_path / "sweep.html")
    assert (page.after("best top-1"), page.after("failed"), NAME in page.texts) == ("90.00%", "1", True)


def test_a_dot_of_the_front_has_its_own_label(document):
    designs = {(8, "os"): (50, False), (8, "ws"): (90, False), (4, "os"): (50, True), (4, "is"): (50, True)}
    points = [
        {"settings": {"array.rows": rows, "array.dataflow": flow}, "pareto": is_on_front, "error": None}
        | {"sqnr_db": 30.0 - (flow == "ws"), "cost_figures": {"cycles": cycles}, "spec": document["spec"]}
        for (rows, flow), (cycles, is_on_front) in designs.items()
    ]
    found = {"model": "m", "varied": ["array.rows", "array.dataflow"], "float": None, "points": points}
    axes = drawn(sweep.content_of(found | {"objectives": ["sqnr_db", "cycles"]}).plots[-1])
    assert ([text.get_text() for text in axes.texts], axes.get_ylabel()) == (["4, os\n4, is"], "SQNR dB")
    flat = found | {"objectives": ["sqnr_db", "cycles"], "points": [point | {"sqnr_db": 30.0} for point in points]}
    [plot] = sweep.content_of(flat).plots
    assert (plot.name, drawn(plot).get_ylabel()) == ("cycles-against-array-dataflow", "cycles")


def test_errors_are_ranked_and_traffic_is_stacked(document, sim):
    levels = dict.fromkeys(("inputs_db", "accumulation_db", "analog_db", "total_db", "output_db"))
    document["errors"] = [
        levels | {"name": name, "rank": rank, "weights_db": db, "cause": "weights"}
        for name, rank, db in (("a", 2, 40.0), ("b", 1, 9.0))
    ]
    document["costs"] = costs(sim).to_dict()
    plots = {plot.name: plot for plot in run.content_of(document).plots}
    errors = drawn(plots["errors"])
    assert [name.get_text() for name in errors.get_yticklabels()] == ["b", "a"]
    assert [list(line.get_xdata()) for line in errors.lines] == [[9, 40]]
    sums = drawn(plots["traffic"]).containers[-1][0]
    assert (sums.get_x(), sums.get_width()) == (64 * 8 + 128 * 8, document["costs"]["layers"][0]["sum_traffic_bits"])
