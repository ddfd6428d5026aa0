import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.compress.pruning import GradualPruner, load_pruned, masks, prune, remove_masks, weight_mask
from hwsim.errors import HwsimWarning, ModelError, OperandError, SpecError, UnknownNameError
from hwsim.formats import QTensor
from hwsim.verify.exports import Layout, open_export, write_export, writing
from hwsim.verify.tracing import trace_output
from hwsim.verify.vectors import Workload


class Conv1D(nn.Module):
    """As in Hugging Face's GPT-2."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))


class Marked(nn.Module):
    is_array_layer = True

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96, 5))


def images(count=4):
    return torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, steps, pruner=None):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(images()) - 3).square().mean().backward()
        optimizer.step()
        if pruner:
            pruner.step()


def sparse(**settings):
    return hwsim.accelerator("int8", {key.replace("__", "."): value for key, value in settings.items()})


def test_masks_keep_the_largest():
    weight = torch.tensor([[1.0, -4, 3, 2, -6, 5, 7], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, -0.7]])
    assert weight_mask(weight, "2:4").int().tolist() == [[0, 1, 1, 0, 1, 0, 1], [0, 0, 1, 1, 0, 1, 1]]
    for by in ("magnitude", "channel"):
        assert weight_mask(weight, 0.5, by).int().tolist() == [[1] * 7, [0] * 7]
    assert weight_mask(torch.ones(2, 5), 0.3).sum() == 7
    assert weight_mask(weight, 0.99, "channel")[0].all()


def test_global_pruning_takes_from_the_layer_with_small_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    nn.init.uniform_(model[0].weight, 1, 2)
    nn.init.uniform_(model[1].weight, -0.5, 0.5)
    assert prune(model, 0.25, "global") == {"0": 0.0, "1": 0.5}
    assert prune(model, 0.25, exclude="1") == {"0": 0.25}
    assert prune(model, 0.25, layers="kind:linear") == {"0": 0.25, "1": 0.5}


def test_each_kind_of_layer_is_pruned_along_k():
    attention = nn.MultiheadAttention(8, 2)
    model = nn.ModuleDict({"attn": attention, "gpt": Conv1D(3, 8), "own": Marked(), "line": nn.Conv1d(4, 2, 3)})
    assert prune(model, "1:4") == dict.fromkeys(["attn.in_proj", "attn.out_proj", "gpt", "own", "line"], 0.75)
    for by_k in (attention.in_proj_weight, model["gpt"].weight.T, model["own"].weight, model["line"].weight.mT):
        assert (by_k.reshape(-1, 4).count_nonzero(1) == 1).all()


def test_masks_hold_under_momentum_and_in_a_state_dict():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    train(model, optimizer, 2)
    prune(model, 0.5)
    before = model[3].weight.detach().clone()
    train(model, optimizer, 3)
    assert torch.equal(model[3].weight != 0, masks(model)["3"])
    assert not torch.equal(model[3].weight, before)
    fresh = network()
    load_pruned(fresh, model.state_dict())
    twin = copy.deepcopy(fresh)
    remove_masks(fresh)
    assert fresh.state_dict().keys() == network().state_dict().keys()
    assert all(torch.equal(other(images()), model(images())) for other in (fresh, twin))


def test_a_tied_embedding_is_left_alone():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    model[1].weight = model[0].weight
    prune(model, "2:4")
    remove_masks(model)
    assert [int(part.weight.count_nonzero()) for part in model] == [40, 20]


@pytest.mark.parametrize("regrowth", [True, False])
@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_gradual_pruning_follows_its_schedule(sparsity, regrowth):
    model, shares = network(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    pruner = GradualPruner(model, sparsity, steps=4, start=1, schedule="linear", regrowth=regrowth, layers="3")
    for _ in range(5):
        train(model, optimizer, 1, pruner)
        shares.append(pruner.sparsity["3"])
        assert torch.equal(model[3].weight != 0, masks(model)["3"])
    assert shares == [0, 0.125, 0.25, 0.375, 0.5]
    assert (pruner.regrown > 0) == regrowth
    final = masks(model)["3"].clone()
    train(model, optimizer, 2, pruner)
    assert torch.equal(model[3].weight != 0, final)


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (SpecError, "below 1", {"sparsity": 1.0}),
        (SpecError, "N < M", {"sparsity": "4:4"}),
        (SpecError, "needs a sparsity", {"chip": "int8"}),
        (SpecError, "takes no by", {"sparsity": "2:4", "by": "channel"}),
        (SpecError, "has no zero", {"sparsity": 0.5, "chip": "xnor-sram"}),
        (UnknownNameError, "no layer matches", {"sparsity": 0.5, "layers": "head"}),
        (ModelError, "leave no layer", {"sparsity": 0.5, "exclude": "*"}),
    ],
)
def test_bad_requests_change_nothing(error, words, arguments):
    model = network()
    with pytest.raises(error, match=words):
        prune(model, **arguments)
    assert not masks(model)


@pytest.mark.parametrize(
    ("preset", "settings", "words"),
    [
        ("int8", {"sparsity.pattern": 124}, "quote it"),
        ("sram-imc", {"sparsity.skip": "inputs"}, "digital array"),
        ("int8", {"sparsity.pattern": "2:4", "partial.bits": 20}, "set partial.terms"),
        ("int8", {"sparsity.skip": "both", "product.multiplier": "mitchell"}, "no product.multiplier"),
        ("int8", {"sparsity.skip": "weights", "weights.format": "binary"}, "has none"),
    ],
)
def test_arrays_whose_bits_skipping_would_change_are_refused(preset, settings, words):
    with pytest.raises(SpecError, match=words):
        hwsim.accelerator(preset, settings)


def test_a_pattern_survives_a_spec_file(tmp_path):
    (tmp_path / "npu.yaml").write_text("sparsity:\n  pattern: 2:4\n")
    hwsim.accelerator(tmp_path / "npu.yaml").save(tmp_path / "again.yaml")
    assert hwsim.accelerator(tmp_path / "again.yaml").spec.sparsity.n_of_m == (2, 4)


def test_a_pattern_shrinks_k_and_weights_that_miss_it_run_dense():
    rng, chip, dense = np.random.default_rng(0), sparse(sparsity__pattern="2:4"), sparse()
    a, full = rng.integers(-99, 99, (5, 67)), rng.integers(1, 99, (67, 20))
    b = full * weight_mask(full.T, "2:4").numpy().T
    result = chip.matmul(a, b)
    assert np.array_equal(result.values, a @ b)
    assert (result.macs, result.macs_saved) == (5 * 67 * 20, 5 * 33 * 20)
    assert result.cycles == dense.matmul(a[:, :34], b[:34]).cycles == dense.matmul(a, b).cycles - result.cycles_saved
    with pytest.warns(HwsimWarning, match="without the 2:4 pattern"):
        assert chip.matmul(a, full).cycles == dense.matmul(a, full).cycles


def cycles_by_hand(depths, dataflow, rows, cols):
    """Of (m, n) outputs."""
    if dataflow == "os":
        corners = itertools.product(range(0, len(depths), rows), range(0, depths.shape[1], cols))
        longest = [depths[m : m + rows, n : n + cols].max() for m, n in corners]
        return sum(k + rows + cols - 2 for k in longest if k)
    streamed, total = depths if dataflow == "ws" else depths.T, 0
    for first, done in itertools.product(range(0, streamed.shape[1], cols), range(0, depths.max(), rows)):
        waiting = sum(row[first : first + cols].max() > done for row in streamed)
        total += waiting + 2 * rows + cols - 2 if waiting else 0
    return total


@pytest.mark.parametrize("dataflow", ["ws", "os", "is"])
@pytest.mark.parametrize("skip", ["weights", "inputs", "both"])
def test_skipping_counts_the_operands_zeros(skip, dataflow):
    rng = np.random.default_rng(0)
    chip = sparse(sparsity__skip=skip, array__dataflow=dataflow, array__rows=3, array__cols=2)
    a, b = (rng.integers(1, 9, shape) * (rng.random(shape) < 0.4) for shape in ((2, 7, 20), (2, 20, 5)))
    depths = ((a != 0) | (skip == "weights")).astype(int) @ ((b != 0) | (skip == "inputs"))
    result = chip.matmul(a, b)
    assert result.macs - result.macs_saved == depths.sum()
    assert result.cycles == sum(cycles_by_hand(one, dataflow, 3, 2) for one in depths)
    assert chip.matmul(a + 1, b + 1).cycles_saved == 0


@pytest.mark.parametrize(("zero_points", "zero"), [("subtract", 2), ("fold", 0)])
def test_a_convolution_skips_what_its_multipliers_see_as_zero(zero_points, zero):
    rng = np.random.default_rng(0)
    codes, filters = rng.integers(0, 3, (2, 4, 5, 6)), rng.integers(0, 2, (6, 2, 3, 2))
    chip = sparse(sparsity__skip="both", zero_points=zero_points)
    result = chip.conv2d(QTensor(codes, "int8", 1.0, 2), filters, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
    taken = np.pad(codes, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=2) != zero
    done = torch.conv2d(torch.tensor(taken).double(), torch.tensor(filters).double(), None, (2, 1), 0, (1, 2), 2)
    assert result.macs - result.macs_saved == done.sum()


def test_an_infinity_on_a_sparse_array_is_pointed_out():
    with pytest.warns(HwsimWarning, match="infinity"):
        result = hwsim.accelerator("fp16", {"sparsity.skip": "weights"}).matmul([[np.inf, 1]], [[0.0], [1]])
    assert (result.macs_saved, result.nans) == (1, 1)


@pytest.fixture(scope="module")
def pruned():
    """Its convolution has idle slots, and a last group that is short. Its weights have zero points."""
    settings = {"convolution__order": "wch", "convolution__channel_block": 2, "weights__symmetric": False}
    chip, model = sparse(sparsity__pattern="2:5", zero_points="subtract", **settings), network()
    prune(model, chip=chip)
    return model, hwsim.compile(model, chip, [images(8)])


def on(sim, **settings):
    return sim.on(hwsim.accelerator(sim.chip, {key.replace("__", "."): value for key, value in settings.items()}))


def test_a_pruned_network_has_the_dense_bits_in_fewer_cycles(pruned):
    model, sim = pruned
    weights, dense = sim.trace(images())["0"].weights, on(sim, sparsity__pattern=None)
    assert (weights.stored == weights.spread(weights.zero_point))[~masks(model)["0"].numpy()].all()
    assert weights.zero_point.any()
    assert torch.equal(sim(images()), dense(images()))
    report = sim.report()
    assert [layer.pattern for layer in report.layers] == ["2:5", "2:5"]
    assert report.layers[1].macs_saved == (96 - 39) * 5
    assert 0 < report.cycles_saved == dense.report().cycles - report.cycles
    assert "saved" in str(report)
    assert "saved" not in str(dense.report())


def test_the_report_says_why_a_layer_saves_less(pruned):
    reordered = on(pruned[1], convolution__order="hwc").report()
    assert [layer.pattern for layer in reordered.layers] == [None, "2:5"]
    assert "0 runs without the 2:5 pattern" in str(reordered)
    folded = str(on(pruned[1], zero_points="fold", sparsity__skip="inputs").report())
    assert "zero points are folded" in folded
    assert "skip the code 0" in folded


def test_skipped_inputs_are_counted_alike_in_any_batches(pruned):
    together, apart = (on(pruned[1], sparsity__skip="inputs") for _ in range(2))
    unrun = together.report().macs_saved
    together(images())
    for image in images().split(1):
        apart(image)
    assert together.report().layers == apart.report().layers
    assert together.report().macs_saved > unrun


@pytest.mark.parametrize("layout", [Layout(), Layout("tiles"), Layout("matrices", orders=("nk",))])
def test_an_export_has_the_kept_weights_and_their_indices(pruned, tmp_path, layout):
    model, sim = pruned
    write_export(tmp_path, [Workload.from_trace(sim.trace(images(1))[name]) for name in "03"], layout)
    cases = open_export(tmp_path).cases
    assert [case.entry.cycles for case in cases] == [layer.cycles for layer in sim.report().layers]
    (values, indices, pattern), linear = cases[1].packed_weights(), cases[1].workload()
    kept, codes = masks(model)["3"].numpy(), linear.tensors["weights"].stored[0].T
    assert (pattern, indices.word.bits) == ((2, 5), 3)
    assert np.array_equal(indices.stored[0].T.ravel(), kept.nonzero()[1] % 5)
    assert np.array_equal(values.stored[0].T.ravel(), codes[kept])
    assert ((codes == linear.tensors["weight_zero_points"].stored[0].T) | kept).all()


def by_hand(preset="int8", **settings):
    chip = hwsim.accelerator(preset, {f"sparsity.{key}": value for key, value in settings.items()})
    return Workload.of_matrices(
        "fc", *chip.operands(np.ones((2, 5)), np.array([[0, 2, 0, 0, 3], [-0.0, 0, 0, 4, 0]]).T)
    )


@pytest.mark.parametrize("preset", ["int8", "fp16"])
@pytest.mark.parametrize(
    ("settings", "values", "indices"),
    [
        ({"skip": "weights"}, [[2, 3], [0, 4]], [[1, 4], [0, 3]]),
        ({"pattern": "1:2"}, [[2, 0, 3], [0, 4, 0]], [[1, 0, 0], [0, 1, 0]]),
    ],
)
def test_packed_weights_by_hand(tmp_path, preset, settings, values, indices):
    packed = write_export(tmp_path, [by_hand(preset, **settings)]).cases[0].packed_weights()
    assert (packed.values.values[0].T.tolist(), packed.indices.stored[0].T.tolist()) == (values, indices)


def test_indices_that_do_not_rebuild_the_weights_are_not_exported(tmp_path, monkeypatch):
    pack = writing.PackedWeights.of

    def misplaced(workload):
        packed = pack(workload)
        return packed._replace(indices=packed.indices.holding(packed.indices.stored[:, ::-1]))

    monkeypatch.setattr(writing.PackedWeights, "of", misplaced)
    with pytest.raises(OperandError, match="was not exported"):
        write_export(tmp_path, [by_hand(skip="weights")])


def test_what_runs_or_is_shown_dense_says_so(pruned, tmp_path):
    layer = Workload.from_trace(on(pruned[1], sparsity__pattern="1:4").trace(images(1))["3"])
    with pytest.warns(HwsimWarning, match="without the 1:4 pattern"):
        (case,) = write_export(tmp_path, [layer]).cases
    assert (case.packed_weights(), case.entry.sparsity.cycles_saved) == (None, 0)
    with pytest.warns(HwsimWarning, match="dense schedule"):
        trace_output(by_hand(skip="weights").solved(), 0, 0, 0)
    faster = Workload.from_trace(pruned[1].trace(images(1))["3"])
    with pytest.warns(HwsimWarning, match="dense schedule"):
        assert {event.place.cycle for event in trace_output(faster, 0, 0, 0).events} == {None}
