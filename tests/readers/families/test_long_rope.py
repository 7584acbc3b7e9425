"""LongRoPE: a sequence that passes the original context has other angles for all its tokens."""

from dataclasses import replace

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import pytest
from readers.families.configs import SWITCH
from readers.families.zoo import tiny
from readers.running import logits_of
from readers.tiny import spec_of

import lowering
from lowering.runtime.sequence import grouped_sequences, next_logits
from lowering.tools.verify.verification import verify

IDS = np.random.default_rng(1).integers(20, size=SWITCH + 6)


def last_logits(length, ids=IDS):
    return logits_of(tiny("phi3").model, ids[:length])[-1]


def test_the_two_sides_differ():
    assert np.abs(logits_of(tiny("phi3").model, IDS)[SWITCH - 1] - last_logits(SWITCH)).max() > 0.1


def test_steps_and_rewinds_are_right_across_the_switch(opened):
    sequence = opened(tiny("phi3").folder).sequence()
    for length in (SWITCH - 1, SWITCH, SWITCH + 1, SWITCH + 2, SWITCH, SWITCH + 5, SWITCH + 3):
        sequence.rewind(min(len(sequence), length - 1))
        actual = sequence.feed(IDS[len(sequence) : length])
        np.testing.assert_allclose(actual, last_logits(length), atol=1e-3, err_msg=str(length))


def test_each_row_of_a_batch_switches_at_its_own_length(opened):
    lengths = np.array([SWITCH + 1, SWITCH - 1, SWITCH - 3])
    ((_, sequences),) = grouped_sequences(opened(tiny("phi3").folder).engine, list(lengths), 8)
    for step in range(3):
        rows = [
            IDS[len(one) : length] for one, length in zip(sequences, lengths + step, strict=True)
        ]
        expected = list(map(last_logits, lengths + step))
        np.testing.assert_allclose(next_logits(sequences, rows), expected, atol=1e-3)


def test_a_long_prompt_has_the_long_angles_from_its_first_chunk_on(exported, monkeypatch):
    monkeypatch.setitem(lowering.runtime.cache.CHUNK_TOKENS, "cpu", 8)
    actual = lowering.Session(exported(tiny("phi3").folder)).logits([IDS])[0]
    np.testing.assert_allclose(actual, logits_of(tiny("phi3").model, IDS), atol=1e-3)


def test_no_guess_takes_a_run_across_the_switch(talker, tmp_path, passes):
    spec = replace(spec_of(tiny("phi3").folder), vocabulary_size=95)
    session = lowering.Session(lowering.export(talker(spec), tmp_path / "out"), threads=1)
    plain = session.generate("abcabcabcabcabcabcabc", 30, guess=False)
    passes.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "lowering.runtime.speculation.Speculator.guess", lambda _, most: [1] * min(most, 5)
        )
        assert session.generate("abcabcabcabcabcabcabc", 30) == plain
    assert SWITCH + 6 in passes


def test_a_caller_that_passes_the_switch_with_stale_keys_gets_an_error(exported):
    session = onnxruntime.InferenceSession(exported(tiny("phi3").folder, "onnx") / "model.onnx")
    past = np.zeros((1, 2, SWITCH, 16), np.float32)
    inputs = {one.name: past for one in session.get_inputs()}
    inputs |= {
        "input_ids": [[0]],
        "position_ids": [[SWITCH]],
        "attention_mask": [[1] * (SWITCH + 1)],
    }
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, inputs)


def test_genai_is_kept_within_a_switch_that_it_does_not_know(exported):
    model = genai.Model(str(exported(tiny("phi3").folder)))
    with pytest.raises(RuntimeError, match="exceed"):
        genai.Generator(model, genai.GeneratorParams(model)).append_tokens(IDS.astype(np.int32))


def test_genai_fills_its_cache_anew_at_the_switch_of_phi3(exported):
    spec = spec_of(tiny("phi3").folder)
    scaling = replace(spec.rope_scaling, original_context=4096)
    folder = exported(
        replace(spec, rope_scaling=scaling, maximum_context=8192, sliding_window=None)
    )
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    assert parameters.get_search_options()["max_length"] == 4096
    parameters.set_search_options(max_length=4200)
    running = genai.Generator(model, parameters)
    running.append_tokens(np.resize(IDS, 4094).astype(np.int32))
    for _ in range(5):
        running.generate_next_token()
    expected = lowering.Session(folder).sequence().feed(running.get_sequence(0))
    np.testing.assert_allclose(running.get_logits()[0, 0], expected, atol=1e-3)


@pytest.mark.parametrize(("side", "tokens"), [("short_divisors", 20), ("long_divisors", None)])
def test_verify_checks_the_side_that_its_prompt_is_on(exported, side, tokens):
    spec = spec_of(tiny("phi3").folder)
    wrong = replace(spec, rope_scaling=replace(spec.rope_scaling, **{side: (1.0,) * 6}))
    assert verify(exported(spec), spec, random_weights=0, tokens=tokens, threads=1).passed
    assert not verify(exported(wrong), spec, random_weights=0, tokens=tokens, threads=1).passed
