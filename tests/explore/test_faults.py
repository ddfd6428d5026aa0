"""Faults in networks, and campaigns of them."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.errors import OperandError, SpecError
from hwsim.explore.costs import costs
from hwsim.explore.faults import campaign, injection
from hwsim.explore.faults.results import shares_of
from hwsim.explore.reports import write_report
from hwsim.frontend.pipeline import simulation
from hwsim.models.dataset import Dataset
from hwsim.models.zoo import load_builtin, load_digits
from hwsim.verify.exports import write_export
from hwsim.verify.tracing import trace_output
from hwsim.verify.vectors import Workload
from tests.frontend.test_language import IDS, capture_of

IMAGES, LABELS = (x[:4] for x in load_digits("test"))
DATA = Dataset.from_arrays(IMAGES, LABELS)
STUCK = {"site": "sum", "kind": "stuck_1", "pe": [3, 2], "bit": 13}
NOISY_WEIGHTS = {"site": "weight_memory", "kind": "flip", "rate": 0.01}


@cache
def compiled(name):
    if name != "wide":
        return hwsim.compile(load_builtin(name), "int8", [IMAGES])
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, (3, 5), 2, (1, 3), groups=2)]
    convolutions += [
        nn.Conv2d(4, 4, 3, padding=2, dilation=2),
        nn.Conv2d(4, 4, 1, 2),
        nn.Conv2d(4, 4, 2, padding="same"),
    ]
    return hwsim.compile(nn.Sequential(*convolutions), "int8", [inputs_of(name)]).on({"array": {"rows": 4, "cols": 2}})


def inputs_of(name):
    return np.random.default_rng(0).normal(size=(2, 2, 33, 40)).astype(np.float32) if name == "wide" else IMAGES


@pytest.mark.parametrize(
    "changes",
    [
        {"faults": [STUCK]},
        {"faults": [STUCK], "array.dataflow": "os"},
        {"faults": [NOISY_WEIGHTS | {"rate": 0.05}], "protection.weight_memory": "secded"},
        {"faults": [NOISY_WEIGHTS | {"site": "activation_memory"}], "read_seed": 3},
        {"layers.kind:matmul.faults": [{"site": "weight", "kind": "flip", "rate": 1e-4}]},
    ],
)
def test_faults_act_and_batching_changes_nothing(changes, tmp_path):
    sound = compiled("digits-vit")
    sound.on(changes).save(tmp_path / "faulty.hwsim")
    whole, loaded = sound.on(changes)(IMAGES), hwsim.load(tmp_path / "faulty.hwsim")
    assert not torch.equal(whole, sound(IMAGES))
    assert np.array_equal(whole, np.concatenate([loaded(IMAGES[i : i + 1], first_sample=i) for i in range(4)]))


def test_a_method_sees_the_sound_hardware():
    model, faulty = load_builtin("digits-resnet"), hwsim.accelerator("int8", {"faults": [NOISY_WEIGHTS, STUCK]})
    sound, own = (hwsim.compile(model, chip, [IMAGES], methods=["bias_correction"]) for chip in ("int8", faulty))
    assert torch.equal(sound.on(faulty)(IMAGES), own(IMAGES))


@pytest.mark.parametrize("cache_format", [None, "int4"])
def test_a_fault_in_the_cache_stays_with_its_token(cache_format):
    sound = simulation(capture_of("gpt2"), hwsim.accelerator("int8-llm", {"cache.format": cache_format}))
    sim, ids = sound.on({"faults": [{"site": "kv_memory", "kind": "flip", "rate": 0.02}], "seed": 1}), IDS[:2, :6]
    whole = sim.step(ids)[0]
    assert not torch.equal(whole, sound.step(ids)[0])
    assert torch.equal(whole, sim.step(ids[:, 5:], sim.step(ids[:, :5])[1])[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (STUCK | {"layer": "conv"}, "no layer is called 'conv'; did you mean 'conv1'"),
        (NOISY_WEIGHTS | {"site": "kv_memory"}, "this network has no KV cache"),
    ],
)
def test_a_fault_that_the_network_cannot_have_is_refused(fault, message):
    with pytest.raises(SpecError, match=message):
        compiled("digits-resnet").on({"faults": [fault]})


def test_a_faulty_layer_is_traced_and_exported(tmp_path):
    flips = {"site": "product", "kind": "flip", "rate": 1e-4}
    sim = compiled("digits-resnet").on({"faults": [NOISY_WEIGHTS, STUCK, flips]})
    layer, sound = (x.trace(IMAGES[:1])["layer1.0.conv1"] for x in (sim, compiled("digits-resnet")))
    assert 0 < np.mean(layer.weights.stored != sound.weights.stored) < 0.2
    workload = Workload.from_trace(layer)
    assert np.array_equal(workload.tensors["bias"].stored, Workload.from_trace(sound).tensors["bias"].stored)
    write_export(tmp_path / "vectors", [workload])  # It works the results out again from its files.
    events = trace_output(workload, 0, 5, 2).events
    assert all(event.step.accumulator >> 13 & 1 for event in events if event.place.row == 3)
    assert events[-1].step.accumulator == workload.tensors["accumulators"].stored[0, 5, 2]


def test_protection_costs_its_check_bits():
    sim = compiled("digits-resnet")
    weights = sum(node.args[1].stored.size for node in sim.program.layers)
    protected = sim.on({"protection": {"weight_memory": "secded", "word": 8}})
    assert costs(protected).total.bits_stored == costs(sim).total.bits_stored + weights


@pytest.mark.parametrize("name", ["wide", "digits-vit"])
def test_running_only_what_a_fault_reaches_equals_the_whole_run(name):
    sim, x, changed = compiled(name), inputs_of(name)[:1], 0
    sites = ["input", "weight", "product", "sum", "weight_memory", "activation_memory"]
    space = injection.FaultSpace.of(sim.program, sites, False, 0, False)
    injector = injection.Injector(sim, space, [x], 0)
    for fault in injector.faults(0, 60):
        expected = sim.on({"faults": [fault]})(x)
        assert np.array_equal(injector.outputs(fault)[0], expected), fault
        changed += not torch.equal(expected, sim(x))
    assert changed > 10


def test_the_interval_is_wilsons():
    shares = shares_of([{"outcome": "masked"}] * 81 + [{"outcome": "answer"}] * 182, 0.95)
    assert shares["masked"]["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe (1998), table II.


def test_a_campaign_reaches_its_margin_resumes_and_replays(tmp_path, monkeypatch):
    sim, options = compiled("digits-resnet"), {"margin": 0.04, "rates": [0.05], "store": tmp_path / "store"}
    sim = sim.on({"array": {"rows": 2, "cols": 2, "dataflow": "is"}})
    noise = np.random.default_rng(0).random(IMAGES.shape, np.float32)  # It leaves the answer in doubt.
    data = Dataset.from_arrays(noise, sim(noise).argmax(1).numpy())
    found = campaign(sim, data, **options)
    assert found.is_precise
    assert len(found.faults) == sum(one["faults"] for one in found.by("pe")) == 1024
    assert max(point["score"] for point in found.curve) < found.sound_score
    for outcome in injection.Outcome:
        number = [one["outcome"] for one in found.faults].index(outcome)
        x = noise[found.faults[number]["sample"]][None]
        faulty, sound = found.replay(number)(x), sim(x)
        assert (torch.equal(faulty, sound), faulty.argmax() != sound.argmax()) == (
            outcome == "masked",
            outcome == "answer",
        )
    monkeypatch.setattr(injection.Injector, "outcome", None)
    again = campaign(sim, data, **options)
    assert (again.faults, again.curve, again.reused) == (found.faults, found.curve, 7)
    files = write_report(tmp_path / "faults.svg", "faults", json.loads(json.dumps(found.to_dict())))
    assert [file.stem for file in files] == ["faults", "faults-array", "faults-bits", "faults-layers"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["wieght"]}, "there is no site 'wieght'; did you mean 'weight'"),
        ({"sites": ["net:x"]}, "^only a PE in Verilog has nets"),
        ({"sites": ["kv_memory"]}, "no KV cache"),
        ({"confidence": 95}, "confidence is a share above 0 and below 1, not 95"),
        ({"rates": [2]}, "an error rate is a share"),
    ],
)
def test_a_campaign_that_cannot_run_gets_one_line(options, message):
    with pytest.raises((OperandError, SpecError), match=message):
        campaign(compiled("digits-resnet"), DATA, **options)
