import numpy as np
import pytest

from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.splits import folds, hold_out
from keras_lbd.training.errors import UserError


def rows(y, groups=None, ordered=False):
    groups = None if groups is None else np.asarray(groups)
    return Rows(np.zeros((len(y), 1)), np.asarray(y), groups, ordered)


def test_hold_out_takes_each_class_in_proportion():
    data = rows([0] * 80 + [1] * 20)
    kept, held = hold_out(data, 0.2, seed=0, stratify=True)
    assert np.bincount(data.y[held]).tolist() == [16, 4]
    assert sorted([*kept, *held]) == list(range(100))


def test_the_seed_decides_the_split():
    first, again, other = (hold_out(rows([0] * 50), 0.2, seed, False)[1] for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()


def test_a_class_with_one_row_is_kept():
    kept, _ = hold_out(rows([0] * 20 + [1]), 0.6, seed=0, stratify=True)
    assert 20 in kept


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_neither_side_is_empty(fraction):
    assert all(map(len, hold_out(rows([0, 1, 2]), fraction, seed=0, stratify=True)))


@pytest.mark.parametrize("stratify", [False, True])
def test_no_group_is_divided(stratify):
    random = np.random.default_rng(0)
    data = rows(random.integers(3, size=500), random.integers(60, size=500) * 7)
    for fit, held in [hold_out(data, 0.2, 0, stratify), *folds(data, 5, 0, stratify)]:
        assert not set(data.groups[fit]) & set(data.groups[held])
        assert 70 <= len(held) <= 130


def test_ordered_rows_give_up_the_latest():
    data = rows([0, 1] * 5, [9, 1, 9, 2, 3, 4, 5, 6, 7, 8], ordered=True)
    assert hold_out(data, 0.2, seed=0, stratify=True)[1].tolist() == [0, 2]


def test_ordered_folds_are_blocks_of_time():
    data = rows([0] * 6, [5, 4, 3, 2, 1, 0], ordered=True)
    assert [held.tolist() for _, held in folds(data, 3, 0, True)] == [[4, 5], [2, 3], [0, 1]]


def test_folds_hold_each_row_once_and_share_out_the_classes():
    data = rows([0] * 40 + [1] * 10)
    held = [held for _, held in folds(data, 5, seed=0, stratify=True)]
    assert sorted(np.concatenate(held)) == list(range(50))
    assert [np.bincount(data.y[index]).tolist() for index in held] == [[8, 2]] * 5


def test_few_groups_give_few_folds():
    assert len(folds(rows([0] * 9, [0, 1, 2] * 3), 5, seed=0, stratify=False)) == 3


def test_one_group_cannot_be_split():
    with pytest.raises(UserError, match="too few separate rows"):
        folds(rows([0, 1], [4, 4]), 5, seed=0, stratify=False)


@pytest.mark.parametrize("stratify", [False, True])
def test_a_row_with_many_copies_does_not_crowd_out_the_other_held_out_rows(stratify):
    data = rows(np.r_[[0] * 300, np.arange(700) % 2], np.r_[[0] * 300, 1:701])
    for seed in range(50):
        held = hold_out(data, 0.2, seed, stratify)[1]
        assert len(set(data.groups[held])) == len(held) == 200
