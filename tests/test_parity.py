"""Exports against logits from runtimes that we did not write."""

import itertools

import numpy as np
import pytest
from models import PARITY, expected

pytestmark = pytest.mark.parametrize("name", ["loop-small", "riftco-small"])


def test_all_positions_at_once(opened, name):
    ids, logits = expected(name)
    np.testing.assert_allclose(opened(PARITY / name).logits(ids), logits, rtol=0, atol=1e-3)


def test_token_by_token(opened, name):
    ids, logits = expected(name)
    sequence = opened(PARITY / name).sequence()
    got = [sequence.feed([token]) for token in ids[0]]
    np.testing.assert_allclose(got, logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_in_uneven_chunks(opened, name, seed):
    ids, logits = expected(name)
    random, length = np.random.default_rng(seed), ids.shape[1]
    cuts = sorted({0, length, *random.integers(length, size=2 * seed + 1)})
    sequence = opened(PARITY / name).sequence()
    for start, end in itertools.pairwise(cuts):
        got = sequence.feed(ids[1, start:end])
        np.testing.assert_allclose(got, logits[1, end - 1], rtol=0, atol=1e-3)


def test_a_later_token_never_changes_an_earlier_position(opened, name):
    ids, _ = expected(name)
    session = opened(PARITY / name)
    before = session.logits(ids)
    for place in (1, 9, 30):
        changed = ids.copy()
        changed[:, place] = (ids[:, place] + 1) % 96
        after = session.logits(changed)
        np.testing.assert_array_equal(after[:, :place], before[:, :place])
        assert np.abs(after[:, place] - before[:, place]).max() > 0.1


def test_each_row_of_a_padded_batch_equals_its_solo_run(opened, name):
    ids, logits = expected(name)
    got = opened(PARITY / name).logits([ids[0, :3], ids[1, :37], ids[0, :7]])
    for row, source, length in ((0, 0, 3), (1, 1, 37), (2, 0, 7)):
        np.testing.assert_allclose(got[row, -length:], logits[source, :length], rtol=0, atol=1e-3)


def test_a_mask_may_put_padding_anywhere(opened, name):
    ids, logits = expected(name)
    mask = np.random.default_rng(0).random(ids.shape) < 0.7
    spread = np.zeros_like(ids)
    for row in range(2):
        spread[row, mask[row]] = ids[row, : mask[row].sum()]
    got = opened(PARITY / name).logits(spread, attention_mask=mask)
    for row in range(2):
        wanted = logits[row, : mask[row].sum()]
        np.testing.assert_allclose(got[row, mask[row]], wanted, rtol=0, atol=1e-3)
