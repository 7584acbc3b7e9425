"""Wherever a call is interrupted, its sequence is as before the call or as after it."""

import collections

import numpy as np
import pytest
from interrupts import at_every_line
from models import DENSE, LOOPED

import lowering
from lowering.runtime import buffers, cache, pool

IDS = np.random.default_rng(0).integers(97, size=400).tolist()
FORKS = collections.deque(maxlen=1000)  # kept, as Python ignores an interrupt while it frees one


def fork_and_step(sequence):
    FORKS.append(sequence.fork())
    sequence.feed(IDS[30:31])


CALLS = {
    # name: tokens at the start, the call, tokens at the end
    "the first feed": (0, lambda sequence: sequence.feed(IDS[:30]), 30),
    "a step": (30, lambda sequence: sequence.feed(IDS[30:31]), 31),
    "growth, in chunks": (200, lambda sequence: sequence.score(IDS[200:300]), 300),
    "a step after a fork": (30, fork_and_step, 31),
    "a short rewind": (60, lambda sequence: sequence.rewind(50), 50),
    "a rewind past the ring": (60, lambda sequence: sequence.rewind(20), 20),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("spec", "target", "kernels"),
    [(LOOPED, "cpu", True), (DENSE, "ort", True), (LOOPED, "cpu", False), (DENSE, "onnx", True)],
    ids=["cpu", "ort", "bodies", "onnx"],
)
def test_an_interrupt_at_any_line_leaves_a_true_sequence(
    exported, monkeypatch, spec, target, kernels, call
):
    monkeypatch.setitem(cache.CHUNK_TOKENS, "cpu", 64)
    session = lowering.Session(exported(spec, target), threads=1, kernels=kernels)
    wanted, (before, act, after) = session.logits([IDS])[0], CALLS[call]

    def prepare():
        sequence = session.sequence()
        if before:
            sequence.feed(IDS[:before])
        return sequence

    stops = 0
    for stops, sequence in enumerate(at_every_line(prepare, act), 1):
        assert sequence.ids in (IDS[:before], IDS[:after]), stops
        start, litter = len(sequence), [np.full(2 * 256 * 16, np.nan, "f4") for _ in range(16)]
        np.testing.assert_allclose(sequence.feed([IDS[start]]), wanted[start], atol=1e-4)
        del litter  # it took the place of any memory that was freed
    assert stops >= 3


@pytest.mark.parametrize("granted", range(4))
def test_a_cache_that_cannot_grow_still_serves_what_fits(exported, monkeypatch, granted):
    session = lowering.Session(exported(DENSE, "ort"), threads=1)
    wanted, sequence = session.logits([IDS])[0], session.sequence()
    sequence.feed(IDS[:100])
    grants, resized = iter(range(granted)), buffers.HostBuffer.resized

    def within_memory(buffer, slots):
        if slots > 256 and next(grants, None) is None:
            raise MemoryError
        return resized(buffer, slots)

    monkeypatch.setattr(buffers.HostBuffer, "resized", within_memory)
    with pytest.raises(MemoryError):
        sequence.feed(IDS[100:])
    np.testing.assert_allclose(sequence.feed(IDS[100:110]), wanted[109], atol=1e-4)


@pytest.mark.parametrize("spec", [DENSE, LOOPED])
def test_a_full_pool_still_serves_what_fits_and_what_is_given_back(exported, monkeypatch, spec):
    wanted = lowering.Session(exported(spec), threads=1).logits([IDS])[0]
    monkeypatch.setattr(pool, "_MOST_PAGES", 4)
    session = lowering.Session(exported(spec), threads=1)
    sequence, other = session.sequence(), session.sequence()
    sequence.feed(IDS[:100])
    other.feed(IDS[:100])
    with pytest.raises(MemoryError, match="hold 512 tokens"):
        sequence.feed(IDS[100:])
    np.testing.assert_allclose(sequence.feed(IDS[100:110]), wanted[109], atol=1e-4)
    del other
    np.testing.assert_allclose(sequence.feed(IDS[110:]), wanted[-1], atol=1e-4)
