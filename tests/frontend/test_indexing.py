"""Operators that sort, select and scatter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hwsim
from hwsim.graph.plain import top_indices
from tests.support.networks import Function, compiled


@given(st.lists(st.sampled_from([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan]), min_size=1, max_size=40), st.booleans())
def test_equal_elements_keep_their_order(values, largest):
    keys = [(1, 0) if np.isnan(x) else (0, x) for x in values]
    expected = sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)
    assert top_indices(None, np.float32(values), len(values), 0, largest).tolist() == expected


def test_codes_are_sorted_as_integers_and_ties_go_to_the_lower_index(tmp_path):
    layer, x = nn.Linear(2, 6), torch.rand(8, 2)
    layer.weight.data, layer.bias.data = torch.zeros(6, 2), torch.tensor([1.0, 3, 1, 3, 2, 3])
    sim = compiled(Function(lambda m, x: tuple(m.fc(x).topk(4)), fc=layer), x, preset="int8-only")
    sim.save(tmp_path / "saved.hwsim")
    values, indices = hwsim.load(tmp_path / "saved.hwsim")(x[:1])
    assert indices.tolist() == [[1, 3, 5, 4]]
    assert values[0].tolist() == pytest.approx([3, 3, 3, 2], abs=0.02)


@pytest.mark.filterwarnings("ignore:no operation of this model")
def test_selections_and_scatters_give_torchs_values():
    def forward(m, x):
        order, pooled = x.argsort(1, descending=True), F.max_pool2d(x, 2, return_indices=True)
        return {
            "topk": tuple(x.topk(3, 2, largest=False)),
            "sort": tuple(x.sort(stable=True, dim=-1)),
            "cummax": tuple(x.round().cummax(2)),
            "signbit": x.round().signbit(),
            "prod": x.prod(1),
            "search": [torch.searchsorted(x.round().sort().values, x.round(), right=side) for side in (False, True)],
            "scatter": x.scatter(1, order[:, :2, :5], -x),
            "scatter a number": x.scatter(1, order[:, :1], 2.0),
            "scatter_add": x.scatter_add(1, order // 2, x),
            "index_add": x.index_add(1, torch.tensor([0, 0, 2]), x),
            "pool indices": F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
            "adaptive pool": F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
            "unpool": F.max_unpool2d(*pooled, 2, output_size=(6, 7)),
            "fold": F.fold(F.unfold(x, 3, padding=1), (6, 7), 3, padding=1),
            "rrelu": (F.rrelu(x), F.rrelu(x.clone(), 0.2, 0.6, inplace=True)),
        }

    model, x = Function(forward), torch.randn(5, 3, 6, 7)
    torch.testing.assert_close(compiled(model, x[:2])(x), model(x))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 4))

    def forward(self, ids, offsets, weights):
        def bags(mode, **options):
            return F.embedding_bag(ids, self.table, offsets, mode=mode, **options)

        ends = torch.cat([offsets, torch.full((1,), ids.shape[0])])
        return [
            *(bags(mode, padding_idx=padding) for mode in ("sum", "mean", "max") for padding in (None, -2)),
            bags("sum", per_sample_weights=weights),
            F.embedding_bag(ids, self.table, ends, include_last_offset=True),
        ]


@pytest.mark.filterwarnings("ignore:no operation of this model")
@pytest.mark.parametrize("offsets", [[0, 1], [0, 3, 3, 5]])
def test_bags_of_any_sizes_give_torchs_values(offsets):
    """In the first example, ids and offsets look like one batch of samples."""
    model, count = Bags(), offsets[-1] + 1
    sim = hwsim.compile(model, "int8", example=(torch.arange(count), torch.tensor(offsets), torch.rand(count)))
    inputs = torch.tensor([7, 7, 1, 8, 8, 0, 7, 2]), torch.tensor([0, 2, 2, 3, 8]), torch.randn(8)
    torch.testing.assert_close(sim(*inputs), model(*inputs))
