"""The options of the calls that write text, and what their replies tell."""

import dataclasses
import json
import pickle
import uuid
from datetime import datetime

import numpy as np
import pytest
from models import DENSE

import lowering
from lowering import LoweringError
from lowering.runtime.sampling import Sampling
from lowering.text.sampling_defaults import SamplingDefaults, read_sampling_defaults

SPEC = dataclasses.replace(DENSE, vocabulary_size=95, maximum_context=600)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def session_with(talker, tmp_path):
    def make(**settings):
        source = talker(SPEC)
        (source / "generation_config.json").write_text(json.dumps(settings))
        return lowering.Session(lowering.export(source, tmp_path / "out"), threads=1)

    return make


@pytest.fixture
def session(session_with):
    return session_with()


def test_the_publisher_s_penalty_applies_when_greedy_as_in_transformers_and_genai(session_with):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    session = session_with(repetition_penalty=1.6, eos_token_id=1)
    ids, penalize = session.tokenizer.encode("abcabc"), RepetitionPenaltyLogitsProcessor(1.6)
    for _ in range(30):
        logits = torch.tensor(session.logits([ids])[:, -1])
        ids.append(int(penalize(torch.tensor([ids]), logits).argmax()))
    wanted = session.tokenizer.decode(ids[6:])
    assert session.generate("abcabc", 30) == session.generate(["abcabc", "x"], 30)[0] == wanted
    assert session.generate("abcabc", 30, repetition_penalty=1) != wanted
    assert in_genai(session.engine.folder, ids[:6], 36) == ids


def in_genai(folder, prompt, length, **search):
    import onnxruntime_genai as genai  # a GPU's tests are collected from this folder without it

    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length, **search)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.int32(prompt))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_k": 0}, {"top_k": 500}, {"top_p": 0.5}])
def test_genai_samples_as_the_publisher_asks(session_with, settings):
    session = session_with(do_sample=True, temperature=0.9, **settings)
    picks = {in_genai(session.engine.folder, [1], 2, random_seed=seed)[1] for seed in range(12)}
    likeliest = np.argsort(-session.logits([[1]])[0, 0])[: settings.get("top_k") or None]
    assert len(picks) > 1
    assert picks <= set(likeliest)


def test_with_no_end_token_genai_writes_on_past_token_0(session):
    pairs = [[a, b] for a in range(1, 20) for b in range(1, 90)]
    prompt = pairs[np.flatnonzero(session.logits(pairs)[:, 1].argmax(axis=1) == 0)[0]]
    ids = in_genai(session.engine.folder, prompt, 10)
    assert (len(ids), ids[2]) == (10, 0)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, {}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "temperature": None}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"top_p": 0.9}),
        ({"temperature": 0.6, "min_p": 0.1}, {"temperature": 0.6, "min_p": 0.1}),
        ({"temperature": 1.0, "top_k": 50, "top_p": 1.0}, {"top_k": 50}),
    ],
)
def test_the_publisher_s_settings_are_read(tmp_path, settings, wanted):
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert read_sampling_defaults(tmp_path) == SamplingDefaults(**wanted)


def test_a_setting_that_we_lack_or_that_means_nothing_is_named_and_not_applied(session_with):
    with pytest.warns(UserWarning, match=r"apply top_p \(1.1\), no_repeat_ngram_size \(3\)$"):
        session = session_with(no_repeat_ngram_size=3, num_beams=1, top_p=1.1, do_sample=False)
    assert session.sampling_defaults == SamplingDefaults()


@pytest.mark.parametrize("seed", range(3))
def test_min_p_keeps_the_tokens_that_transformers_keeps(seed):
    import torch
    from transformers import MinPLogitsWarper, TopPLogitsWarper

    random = np.random.default_rng(seed)
    logits = random.standard_normal(12, np.float32)
    scores = TopPLogitsWarper(0.8)(None, torch.tensor(logits[None] / 0.7))
    kept = torch.isfinite(MinPLogitsWarper(0.3)(None, scores))[0].numpy()
    sampling = Sampling(0.7, top_p=0.8, min_p=0.3)
    assert {sampling.pick(logits, random) for _ in range(400)} == set(np.flatnonzero(kept))


@pytest.mark.parametrize("limit", [{"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}])
def test_a_limit_with_no_temperature_samples(session, limit):
    sampled = session.generate("a", 20, seed=1, **limit)
    assert sampled == session.generate("a", 20, 1.0, seed=1, **limit) != session.generate("a", 20)
    assert session.generate("a", 20, 0, **limit) == session.generate("a", 20)


def test_copies_of_a_prompt_get_different_samples_and_the_same_ones_each_time(session):
    samples = session.generate(["a"] * 3, 20, temperature=1, seed=7)
    assert len(set(samples)) == 3
    assert samples == session.generate(["a"] * 3, 20, temperature=1, seed=7)
    assert samples[0] == session.generate("a", 20, temperature=1, seed=7)


def test_a_reply_tells_why_it_ended(session_with):
    session = session_with(eos_token_id=list(range(0, 95, 4)))
    prompts = [chr(code) * length for code in range(40, 60) for length in (1, 598)]
    together = session.generate(prompts, 3)
    for prompt, reply in zip(prompts, together, strict=True):
        limit = "length" if len(prompt) == 1 else "context"
        wanted = limit if len(reply) == min(3, 600 - len(prompt)) else "stop"
        stream = session.stream(prompt, 3)
        assert stream.finish_reason is None
        assert "".join(stream) == reply
        assert stream.finish_reason == reply.finish_reason == wanted
    assert {reply.finish_reason for reply in together} == {"stop", "length", "context"}
    assert pickle.loads(pickle.dumps(reply)).finish_reason == reply.finish_reason


def test_a_reply_whose_sequence_was_used_meanwhile_is_an_error(session):
    sequence, other = session.sequence(), [{"role": "user", "content": "Other"}]
    first, second = (session.chat(chat, 20, sequence=sequence) for chat in (HI, other))
    next(first)
    begun = next(second)
    with pytest.raises(LoweringError, match="used for something else"):
        next(first)
    assert begun + "".join(second) == "".join(session.chat(other, 20))

    third = session.chat(HI, 20, sequence=sequence)
    next(third)
    sequence.rewind(3)
    with pytest.raises(LoweringError, match="used for something else"):
        next(third)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.chat(HI, max_tokens=4), "max_tokens is not an option; did you mean max_new"),
        (lambda s: s.generate(["a"], topk=4), "topk is not an option; did you mean top_k"),
        (lambda s: s.chat(HI, enable_thinking=False), "go in chat_template_kwargs"),
        (lambda s: s.chat("text"), "messages"),
        (lambda s: s.chat([]), "messages"),
        (lambda s: s.chat(HI, sequence=[1]), "no sequence"),
        (lambda s: s.generate(None), "a prompt is text"),
        (lambda s: s.generate("a", repetition_penalty=0), "repetition_penalty"),
        (lambda s: s.generate("a", min_p=2), "min_p"),
    ],
)
def test_a_wrong_argument_is_named(session, call, message):
    with pytest.raises(LoweringError, match=message):
        call(session)


@pytest.mark.parametrize("target", ["cpu", "ort"])
def test_one_long_prompt_does_not_pad_a_hundred_short_ones(talker, tmp_path, passes, target):
    session = lowering.Session(lowering.export(talker(SPEC), tmp_path / "out", target), threads=1)
    prompts = [f"n{number}" for number in range(100)]
    prompts.insert(40, "long " * 100)
    rows = list(map(session.tokenizer.encode, prompts))
    alone = [session.generate(prompt, 4) for prompt in prompts]
    passes.clear()
    assert session.generate(prompts, 4) == alone
    logits = session.logits(rows)
    assert sum(passes) < 2 * 1.1 * sum(map(len, rows)) + 4 * len(rows)
    assert len(passes) <= 10
    for row in (0, 40, 100):
        wanted = session.logits([rows[row]])[0]
        np.testing.assert_allclose(logits[row, -len(wanted) :], wanted, atol=1e-4)


def test_a_message_may_carry_objects_of_the_caller_s_that_the_template_never_reads(session):
    stamped = [HI[0] | {"time": datetime.now(), "meta": {"id": uuid.uuid4()}}]
    assert "".join(session.chat(stamped, 5)) == "".join(session.chat(HI, 5))
