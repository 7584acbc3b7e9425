"""Sequences that share runs and pages, against the graph that has no cache."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from models import DENSE, LOOPED
from uncached import IDS, SPECS, plain_logits, text

import lowering
from lowering.runtime.pool import PAGE_SLOTS, Pool
from lowering.runtime.sequence import feed_together, next_logits


def no_copy(*_):
    raise AssertionError("a page was copied")


@pytest.mark.parametrize("name", SPECS)
def test_sequences_join_leave_and_share_runs_in_any_mix(exported, monkeypatch, name):
    monkeypatch.setattr(Pool, "copy", no_copy)
    session, random = lowering.Session(exported(SPECS[name]), threads=2), np.random.default_rng(0)
    sequences = {start: session.sequence() for start in range(4)}
    for _ in range(20):
        rows, logits = {}, {}
        for start in random.permutation(4)[: random.integers(1, 5)]:
            if len(sequences[start]) > 550:
                sequences[start] = session.sequence()
            sequence = sequences[start]
            sequence.rewind(max(len(sequence) - random.choice([0, 0, 0, 16, 30]), 0))
            rows[start] = text(start)[len(sequence) :][: random.choice([1, 1, 9, 70, 600])]
            scored = min(random.choice([1, 1, 5, 550]), len(rows[start]))
            logits[start] = np.empty((scored, 97), np.float32)
        feed_together([sequences[start] for start in rows], rows.values(), logits.values())
        for start, got in logits.items():
            wanted = plain_logits(SPECS[name], start)[: len(sequences[start])][-len(got) :]
            np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_prompt_and_others_steps_take_one_run_with_no_padding(exported, passes):
    session = lowering.Session(exported(LOOPED))
    sequences = [session.sequence() for _ in range(3)]
    next_logits(sequences[:2], [IDS[:3], IDS[:200]])
    next_logits(sequences, [[1], [2], IDS[:90]])
    assert passes == [203, 92]


# From 18 tokens in a run, products of narrow weights take paths that round in other ways.
@pytest.mark.parametrize(("precision", "beside"), [("keep", 300), ("bf16", 14), ("int4", 14)])
@pytest.mark.parametrize("spec", [DENSE, LOOPED])
def test_a_step_has_the_same_bits_whatever_shares_its_run(exported, spec, precision, beside):
    session = lowering.Session(exported(spec, "cpu", precision))
    alone, among, short = (session.sequence() for _ in range(3))
    for sequence in (alone, among):
        sequence.feed(IDS[:510])
    for token in IDS[510:515]:
        got = next_logits([short, among, session.sequence()], [[5, 6], [token], IDS[:beside]])
        np.testing.assert_array_equal(got[1], alone.feed([token]))


@pytest.mark.parametrize("name", ["dense", "windowed", "three-loops"])
def test_a_fork_and_its_parent_go_their_own_ways(opened, name):
    wanted, parent = plain_logits(SPECS[name]), opened(SPECS[name]).sequence()
    parent.feed(IDS[:390])
    forks = [parent.fork(), parent.fork()]
    forks[0].rewind(380)
    forks[0].feed(IDS[::-1][:140])
    np.testing.assert_allclose(parent.score(IDS[390:395]), wanted[390:395], atol=1e-4)
    parent.rewind(382)
    parent.feed(IDS[::-1][:140])
    del parent
    assert forks[1].ids == IDS[:390].tolist()
    np.testing.assert_allclose(forks[1].score(IDS[390:520]), wanted[390:520], atol=1e-4)


def test_a_fork_runs_nothing_again_and_copies_only_the_page_it_writes(
    exported, passes, monkeypatch
):
    parent = lowering.Session(exported(DENSE)).sequence()
    parent.feed(IDS[: 3 * PAGE_SLOTS + 5])
    places, copy = [], Pool.copy
    monkeypatch.setattr(Pool, "copy", lambda *a: places.append(a[2]) or copy(*a))
    fork = parent.fork()
    fork.feed([1])
    fork.feed([2])
    assert (passes[1:], places) == ([1, 1], [3])


def test_threads_grow_and_drop_their_sequences_in_one_pool_at_once(exported):
    session = lowering.Session(exported(LOOPED), threads=2)
    wanted = [plain_logits(LOOPED, start) for start in range(4)]

    def run(start):
        for _ in range(3):
            sequence = session.sequence()
            for end in range(50, 1150, 50):
                got = sequence.feed(text(start)[end - 50 : end])
                np.testing.assert_allclose(got, wanted[start][end - 1], atol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))


def test_memory_follows_the_tokens_that_are_held(exported):
    wide = dataclasses.replace(DENSE, query_head_count=16, key_value_head_count=16, head_width=128)
    session, token_bytes = lowering.Session(exported(wide), threads=1), 2 * 2 * 16 * 128 * 4
    resident, process = [], psutil.Process()
    for _ in range(2):  # the first round takes the memory that a run needs
        sequences = []
        resident.append(process.memory_info().rss)
        for _ in range(20):
            sequences.append(session.sequence())
            sequences[-1].feed(IDS[:PAGE_SLOTS])
        resident.append(process.memory_info().rss)
        sequences.clear()
    held = 20 * PAGE_SLOTS * token_bytes
    assert resident[3] - resident[2] == pytest.approx(held, rel=0.2)
