"""Quantized exports whose caches hold bytes, against the float32 graph that has no cache."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from models import drawn, save_checkpoint
from uncached import IDS, SPECS, plain_logits

import lowering
from lowering.passes.caches import choose_rounded_caches
from lowering.runtime.sequence import next_logits

WIDE = {
    name: dataclasses.replace(SPECS[name], model_width=128, feed_forward_width=128)
    for name in ("dense", "some-windowed", "three-loops")
}
"""Their heads are 32 wide, the least that can be mixed."""


def error(got, wanted):
    """The worst position's, relative to its logits."""
    return np.max(np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))


def rounded(session):
    return [cache.rounded for cache in session.interface.caches]


@pytest.fixture(scope="module", params=WIDE)
def spec(request):
    return WIDE[request.param]


@pytest.fixture(scope="module")
def most_error(spec, tmp_path_factory):
    """Half as much again as the same weights give with float16 caches."""
    folder = tmp_path_factory.mktemp("float16")
    with mock.patch.object(choose_rounded_caches, "HEAD_WIDTHS", ()):
        session = lowering.Session(lowering.export(spec, folder, "cpu", "int8", random_weights=0))
    assert not any(rounded(session))
    return 1.5 * error(session.sequence().score(IDS), plain_logits(spec))


@pytest.mark.parametrize("kernels", [True, False])
def test_any_mix_of_feeding_and_rewinding_follows_the_model(exported, spec, most_error, kernels):
    session = lowering.Session(exported(spec, "cpu", "int8"), kernels=kernels)
    assert all(rounded(session))
    wanted, sequence, random = plain_logits(spec), session.sequence(), np.random.default_rng(1)
    for _ in range(20):
        start = len(sequence)
        end = start + random.choice([1, 2, 17, 110])
        assert error(sequence.score(IDS[start:end]), wanted[start:end]) < most_error
        sequence.rewind(max(end - random.choice([0, 0, 3, 16, 30]), 0))


def test_a_fork_keeps_what_its_parent_writes_over(exported, spec, most_error):
    wanted = plain_logits(spec)[390:520]
    parent = lowering.Session(exported(spec, "cpu", "int8")).sequence()
    parent.feed(IDS[:390])
    fork = parent.fork()
    parent.rewind(382)
    parent.feed(IDS[::-1][:8])
    assert error(parent.score(IDS[390:520]), wanted) > most_error  # so eight slots matter
    assert error(fork.score(IDS[390:520]), wanted) < most_error


def test_genai_runs_the_same_file_on_its_float16_inputs(exported, spec, most_error):
    import onnxruntime_genai as genai

    model = genai.Model(str(exported(spec, "cpu", "int8")))
    running = genai.Generator(model, genai.GeneratorParams(model))
    for start, end in ((0, 400), (400, 401), (401, 410)):
        running.append_tokens(np.int32(IDS[start:end]))
        assert error(running.get_logits()[0, 0], plain_logits(spec)[end - 1]) < most_error


def test_a_token_has_the_same_bits_alone_among_guesses_and_beside_others(exported, spec):
    session = lowering.Session(exported(spec, "cpu", "int4"))
    singly, guessed, beside = (session.sequence() for _ in range(3))
    for sequence in (singly, guessed, beside):
        sequence.feed(IDS[:505])
    steps = [singly.feed([token]) for token in IDS[505:520]]
    np.testing.assert_array_equal(guessed.score(IDS[505:520]), steps)
    for token, step in zip(IDS[505:520], steps, strict=True):
        got = next_logits([session.sequence(), beside], [IDS[:9], [token]])
        np.testing.assert_array_equal(got[1], step)


@pytest.mark.parametrize("matrix", ["key", "value"])
def test_a_block_with_a_loud_channel_keeps_float16(tmp_path, matrix):
    weights = drawn(WIDE["dense"])
    weights[f"blocks.1.attention.{matrix}.weight"][40] *= 30
    source = save_checkpoint(tmp_path / "in", WIDE["dense"], weights)
    session = lowering.Session(lowering.export(source, tmp_path / "out", precision="int8"))
    assert rounded(session) == [True, False]
    sequence = session.sequence()
    steps = [sequence.feed([token]) for token in IDS[:16]]
    np.testing.assert_array_equal(session.logits([IDS[:16]])[0], steps)


@pytest.mark.parametrize("precision", ["keep", "bf16"])
def test_unquantized_exports_round_no_cache(exported, precision):
    assert not any(rounded(lowering.Session(exported(WIDE["dense"], "cpu", precision))))
