import numpy as np
import torch
from torch import Tensor

from nbtensor.common.nests import leaves, map_leaves


def test_leaves_are_replaced_in_every_kind_of_container():
    nest = ("a", [1, {"key": "b"}], slice("c", None, 2), None)
    assert map_leaves(nest, str, str.upper) == ("A", [1, {"key": "B"}], slice("C", None, 2), None)


def test_leaves_are_listed_in_order_without_the_bounds_of_slices():
    assert leaves(("a", [1, {"key": "b"}], slice("c"), "a"), str) == ["a", "b", "a"]
    assert leaves("a", str) == ["a"]


def test_torchs_own_tuples_keep_their_types():
    shape, found = map_leaves((torch.Size([2]), torch.tensor([3, 5]).max(0)), Tensor, Tensor.item)
    assert type(shape) is torch.Size
    assert (found.values, found.indices) == (5, 1)


def test_later_changes_do_not_reach_the_copy():
    nest = {"list": [1], "array": np.zeros(1)}
    copy = map_leaves(nest, str, str.upper)
    nest["list"][0] = nest["array"][0] = 7
    assert (copy["list"], copy["array"].tolist()) == ([1], [0])


def test_a_list_that_holds_itself_is_walked_only_so_far():
    nest = ["a"]
    nest.append(nest)
    assert leaves(nest, str, depth=2) == ["a", "a"]
    assert map_leaves(nest, str, str.upper, depth=2) == ["A", ["A", ...]]
