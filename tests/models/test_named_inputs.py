"""Several inputs and any targets, from .npz files and from torch's Datasets and DataLoaders."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hwsim.errors import DataError
from hwsim.models.arguments import Arguments
from hwsim.models.data import DataReader, as_dataset

SOURCE = """
import torch
from torch.utils.data import DataLoader, TensorDataset

class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = torch.nn.Linear(4, 3), torch.nn.Embedding(5, 3)

    def forward(self, dense, ids, offset=None):
        return self.layer(dense) + self.table(ids)

def build():
    torch.manual_seed(0)
    return Towers()

def loader():
    return DataLoader(TensorDataset(torch.arange(24.0).view(6, 4), torch.arange(6) % 5, torch.arange(6) % 3), 4)

def as_list():
    return [1, 2]

def broken():
    raise KeyError("split")
"""
DENSE, IDS, LABELS = np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(6) % 5, np.arange(6) % 3
TOWERS = DataReader(arguments=Arguments(("dense", "ids", "offset"), ("dense", "ids")))


class Towers(torch.nn.Module):
    def forward(self, dense, ids, offset=None): ...


class Items(torch.utils.data.Dataset):
    def __init__(self, item, count=6):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.item(number)


class Stream(IterableDataset):
    def __iter__(self):
        return map(by_name, range(6))


def by_name(i):
    return {"ids": IDS[i], "dense": DENSE[i].tolist(), "label": int(LABELS[i]), "path": f"{i}.png"}


def in_order(i):
    return torch.tensor(DENSE[i]), torch.tensor(IDS[i]), torch.tensor(LABELS[i])


def check(data):
    for _ in range(2):
        inputs, labels = zip(*data.drop(1).batches(2), strict=True)
        np.testing.assert_array_equal(np.concatenate([x["dense"] for x in inputs]), DENSE[1:])
        np.testing.assert_array_equal(np.concatenate([x["ids"] for x in inputs]), IDS[1:])
        np.testing.assert_array_equal(np.concatenate(labels), LABELS[1:])


@pytest.mark.parametrize(
    "source",
    [
        Items(by_name),
        Items(in_order),
        Items(lambda i: ((DENSE[i], IDS[i]), LABELS[i])),
        Items(lambda i: ({"dense": DENSE[i], "ids": IDS[i]}, LABELS[i])),
        Stream(),
        DataLoader(Items(by_name), 4),
        DataLoader(Items(in_order), 4),
        DataLoader(Items(in_order), 4, collate_fn=list),
        DataLoader(Items(in_order), 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),
        DataLoader(Items(lambda i: in_order(slice(3 * i, 3 * i + 3)), 2), None),
    ],
)
def test_each_form_of_torch_data_gives_the_same_samples(source):
    check(as_dataset(source, Towers()))


def test_shuffling_and_random_samples_are_the_same_on_every_pass():
    loader = DataLoader(Items(lambda i: (torch.rand(2) + i, i)), 2, shuffle=True)
    state = torch.get_rng_state()
    (first, labels), (second, _) = (next(as_dataset(loader).batches(6)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert first[:, 0].astype(int).tolist() == labels.tolist() != sorted(labels)
    assert torch.equal(state, torch.get_rng_state())


def test_samples_of_other_shapes_get_batches_of_their_own_and_targets_keep_their_type():
    data = as_dataset(Items(lambda i: (torch.ones(2 + i // 2), {"boxes": torch.ones(i, 4), "name": "x"}), 3))
    (pair, targets), (single, _) = data.batches(8)
    assert (pair.shape, single.shape, targets[1]["boxes"].shape, targets[1]["name"]) == ((2, 2), (1, 3), (1, 4), "x")


def time_major(batch):
    return pad_sequence([x for x, *_ in batch]), torch.zeros(len(batch))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Items(lambda i: {"dense": DENSE[i], "labels": 0}), "sample 0 lacks the model's input 'ids'"),
        (TensorDataset(torch.ones(6, 4)), "sample 0 lacks the model's input 'ids'"),
        (Items(lambda i: (*in_order(i), 0)), "has 4 parts"),
        (Items(lambda i: by_name(i) | {"ofset": DENSE[i]}), "'ofset' would be left unused"),
        (Items(lambda i: in_order(i)[: 3 - (i == 2)]), "sample 2 has no target"),
        (Items(lambda i: ("text", 1, 0)), "an input is a str"),
        (Items(lambda i: (DENSE[i] * (np.nan if i == 3 else 1), 1)), "sample 3: the input holds NaN"),
        (Items(lambda i: (DENSE[i], 1 // (2 - i))), r"test_named_inputs\.py, line \d+: ZeroDivisionError"),
        (Items(in_order, 0), "has no samples"),
        (DataLoader(Items(in_order), 2, collate_fn=time_major), "put the samples along the first axis"),
        ([in_order(0)], "not a list"),
    ],
)
def test_bad_torch_data(source, message):
    with pytest.raises(DataError, match=message):
        list(as_dataset(source, Towers()).batches(2))


def test_arrays_go_by_the_names_of_the_arguments(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", y=LABELS, ids=IDS.astype(np.uint16), dense=DENSE.astype(">f8"))
    check(TOWERS.open(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"dense": DENSE, "id": IDS}, "lacks the model's input 'ids'; it has 'dense', 'id'"),
        ({"dense": DENSE, "ids": IDS[:5]}, "'dense' has 6, 'ids' has 5"),
        ({"dense": DENSE, "ids": IDS, "labels": DENSE.T}, r"shape \(4, 6\), not a target for each of 6 samples"),
        ({"dense": DENSE, "ids": IDS, "ofset": DENSE}, "would be left unused"),
        ({"dense": DENSE, "ids": IDS, "clicks": LABELS}, "call it 'labels'"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        TOWERS.open(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "message"), [("", "name the function"), (":as_list", "returned list"), (":broken", "KeyError: 'split'")]
)
def test_bad_functions(tmp_path, name, message):
    (tmp_path / "net.py").write_text(SOURCE)
    with pytest.raises(DataError, match=message):
        TOWERS.open(f"{tmp_path}/net.py{name}")


def test_a_function_and_a_file_give_the_same_run_and_slips_get_one_line(tmp_path, monkeypatch, hwsim_cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    np.savez("good.npz", dense=DENSE, ids=IDS, labels=LABELS)
    np.savez("missing.npz", dense=DENSE, labels=LABELS)
    np.savez("wrong.npz", dense=DENSE, ids=IDS, labels=DENSE / 7)
    compiled = hwsim_cli("run net.py:build --data net.py:loader --calibration good.npz --save net.hwsim --json")
    first, second = (json.loads(x.out) for x in (compiled, hwsim_cli("run net.hwsim --data good.npz --json")))
    assert (first["samples"], first["metric"], first["output_sha256"]) == (6, "top1", second["output_sha256"])
    assert first["simulated"]["score"] == second["simulated"]["score"]
    for name, message in (("missing", "lacks the model's input 'ids'"), ("wrong", "float32 of shape (4,)")):
        failed = hwsim_cli(f"run net.hwsim --data {name}.npz --metric top1")
        assert (failed.status, failed.err.count("\n"), message in failed.err) == (2, 1, True), failed.err


@pytest.mark.parametrize("form", ["npz", "torch"])
def test_memory_stays_flat_as_inputs_and_targets_grow(tmp_path, form):
    def peak(count):
        np.savez(tmp_path / "a.npz", **dict.fromkeys(("inputs", "labels"), np.ones((count, 1 << 15), np.float32)))
        items = Items(lambda _: (np.ones(1 << 15, np.float32), np.ones(1 << 15, np.float32)), count)
        tracemalloc.start()
        try:
            data = DataReader().open(tmp_path / "a.npz") if form == "npz" else as_dataset(items)
            assert sum(y[:, 0].sum() for _, y in data.batches(4)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12) * 1.2 > peak(36)
