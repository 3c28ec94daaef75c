import numpy as np
import pytest

from parity.compare import detections
from parity.compare.detections import match
from parity.core.errors import InputError


def rows(*values):
    return np.array(values, np.float32).reshape(-1, 6)


def random_rows(rng, count):
    corner = rng.uniform(0, 300, (count, 2))
    scores, classes = rng.uniform(0.25, 1, count), rng.integers(3, size=count)
    return np.column_stack([corner, corner + rng.uniform(0, 90, (count, 2)), scores, classes]).astype(np.float32)


def test_every_kind_of_change_is_counted():
    before = rows(*([100 * i, 0, 100 * i + 50, 50, 0.8, 0] for i in range(5)))
    after = rows(
        [900, 0, 950, 50, 0.8, 0],
        [300, 0, 350, 50, 0.8, 7],
        [200, 0, 250, 50, 0.6, 0],
        [108, 0, 158, 50, 0.8, 0],
        [0, 0, 50, 50, 0.8, 0],
    )
    counts = match(before, after).agreement(0.25).counts
    assert counts == dict.fromkeys(["kept", "moved", "rescored", "reclassified", "lost", "new"], 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_shuffle_is_undone_and_a_removal_is_found(seed):
    rng = np.random.default_rng(seed)
    before = random_rows(rng, rng.integers(2, 300))
    order = rng.permutation(len(before))
    assert match(before, before[order]).agreement(0.25).cost == 0
    matches = match(before, before[order[1:]])
    np.testing.assert_array_equal(matches.lost, before[order[:1]])
    np.testing.assert_array_equal(*matches.pairs)


@pytest.mark.parametrize("seed", range(10))
def test_loss_is_symmetric_and_between_0_and_1(seed):
    rng = np.random.default_rng(seed)
    a, b = random_rows(rng, 40), random_rows(rng, 55)
    assert 0 < match(a, b).agreement(0.25).loss <= 1
    assert match(a, b).agreement(0.25).loss == pytest.approx(match(b, a).agreement(0.25).loss)


def test_a_hair_costs_nothing_and_a_confident_box_costs_all():
    assert match(rows([0, 0, 9, 9, 0.2501, 0]), rows()).agreement(0.25).loss < 0.01
    assert match(rows([0, 0, 9, 9, 0.9, 0]), rows()).agreement(0.25).loss == pytest.approx(1)


def test_two_empty_sets_weigh_nothing():
    assert match(rows(), rows()).agreement(0.25).weight == 0


def test_nan_matches_nothing_not_even_itself():
    broken = rows([0, 0, np.nan, 9, 0.9, 0], [0, 0, 9, 9, np.nan, 0])
    agreement = match(broken, broken).agreement(0.25)
    assert agreement.counts == {"lost": 2, "new": 2}
    assert agreement.loss == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_padding_is_paired_without_a_search(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    before = np.concatenate([random_rows(rng, 30), np.zeros((200, 6), np.float32), rows([np.nan] * 6)])
    after = before.copy()
    after[:15, :4] += 0.5
    after = rng.permutation(after[:-5])
    searched = match(before, after)
    monkeypatch.setattr(detections, "_BLOCK", 20)
    monkeypatch.setattr(detections, "MAX_OVERLAPS", 1000)
    found = match(before, after)
    assert (found.left.tolist(), found.right.tolist()) == (searched.left.tolist(), searched.right.tolist())
    with pytest.raises(InputError, match="more than 1,000 pairs"):
        match(before, after + 0.1)
