"""Caches, rings, trimming and rewinding, against the graph that has none of them."""

import numpy as np
import pytest
from models import DENSE, LOOPED
from uncached import IDS, SPECS, plain_logits

import lowering
from lowering.runtime.cache import Feed


@pytest.mark.parametrize("name", SPECS)
def test_a_prompt_of_several_chunks_leaves_caches_that_later_steps_can_use(opened, name):
    wanted, sequence = plain_logits(SPECS[name]), opened(SPECS[name]).sequence()
    np.testing.assert_allclose(sequence.feed(IDS[:1030]), wanted[1029], atol=1e-4)
    np.testing.assert_allclose(sequence.score(IDS[1030:1100]), wanted[1030:1100], atol=1e-4)
    for place in range(1100, 1110):
        np.testing.assert_allclose(sequence.feed([IDS[place]]), wanted[place], atol=1e-4)


@pytest.mark.parametrize("name", SPECS)
def test_any_mix_of_feeding_and_rewinding_gives_the_same_logits(opened, name):
    wanted, sequence = plain_logits(SPECS[name]), opened(SPECS[name]).sequence()
    random = np.random.default_rng(1)
    for _ in range(25):
        start = len(sequence)
        end = start + random.choice([1, 2, 17, 45])
        np.testing.assert_allclose(sequence.feed(IDS[start:end]), wanted[end - 1], atol=1e-4)
        sequence.rewind(max(end - random.choice([0, 0, 3, 16, 17, 30]), 0))


def test_rows_padded_by_more_than_a_chunk_equal_their_solo_runs(opened):
    got = opened(LOOPED).logits([IDS[:700], IDS[:40]])
    np.testing.assert_allclose(got[0], plain_logits(LOOPED)[:700], atol=1e-4)
    np.testing.assert_allclose(got[1, -40:], plain_logits(LOOPED)[:40], atol=1e-4)


def test_taking_back_sixteen_tokens_runs_nothing_again(exported, passes):
    sequence = lowering.Session(exported(LOOPED)).sequence()
    sequence.feed(IDS[:200])
    sequence.rewind(184)
    passes.clear()
    np.testing.assert_allclose(sequence.feed([IDS[184]]), plain_logits(LOOPED)[184], atol=1e-4)
    assert passes == [1]


def test_an_interrupted_feed_appends_nothing_and_spoils_nothing(opened, monkeypatch):
    sequence = opened(LOOPED).sequence()
    sequence.feed(IDS[:50])

    def interrupted(*_):  # once the graph has run
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "keep", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sequence.feed(IDS[500:600])
    assert len(sequence) == 50
    np.testing.assert_allclose(sequence.feed([IDS[50]]), plain_logits(LOOPED)[50], atol=1e-4)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([97], "token id 97 is outside the vocabulary of 97"),
        ([3, -1], "token id -1 is outside"),
        ([], "empty"),
        ([1.5], "whole token ids"),
        ([[1, 2]], "flat list"),
        ([[1, 2], [3]], "flat list"),
        ("text", "whole token ids"),
        ([1] * 2044, "2049 tokens do not fit in the model's context of 2048"),
    ],
)
def test_bad_ids_are_refused_and_the_sequence_goes_on(exported, ids, message):
    sequence = lowering.Session(exported(LOOPED)).sequence()
    sequence.feed(IDS[:5])
    with pytest.raises(lowering.LoweringError, match=message):
        sequence.feed(ids)
    np.testing.assert_allclose(sequence.feed([IDS[5]]), plain_logits(LOOPED)[5], atol=1e-4)


@pytest.mark.parametrize("precision", ["keep", "bf16", "int4"])
@pytest.mark.parametrize("spec", [DENSE, LOOPED])
def test_checking_guesses_gives_the_bits_that_single_steps_give(exported, spec, precision):
    session = lowering.Session(exported(spec, "cpu", precision))
    together, singly = session.sequence(), session.sequence()
    for sequence in (together, singly):
        sequence.feed(IDS[:500])
    for start, end in ((500, 517), (517, 520), (520, 522)):
        steps = [singly.feed([token]) for token in IDS[start:end]]
        np.testing.assert_array_equal(together.score(IDS[start:end]), steps)
