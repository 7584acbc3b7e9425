import dataclasses

import numpy as np
import pytest
from models import DENSE, LOOPED, RUNTIMES, WINDOWED

import lowering
from lowering.runtime.speculation import Speculator

# With no ids beyond the tokenizer's, each token is one character.
DENSE, LOOPED, WINDOWED = (
    dataclasses.replace(s, vocabulary_size=95) for s in (DENSE, LOOPED, WINDOWED)
)


@pytest.fixture
def session_of(talker, tmp_path):
    def make(spec=DENSE, runtime="cpu", **options):
        target, open_folder = RUNTIMES[runtime]
        folder = lowering.export(talker(spec, **options), tmp_path / "out", target)
        return open_folder(folder)

    return make


def greedy(session, prompt, count):
    """With no cache, and no guesses."""
    ids = [ord(character) - 32 for character in prompt]
    for _ in range(count):
        ids.append(session.logits([ids])[0, -1].argmax())
    return "".join(chr(32 + token) for token in ids[len(prompt) :])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_greedy_text_is_the_likeliest_token_at_each_step(session_of, runtime):
    session = session_of(LOOPED, runtime)
    assert session.generate("Hello", max_new_tokens=40) == greedy(session, "Hello", 40)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_each_prompt_of_a_batch_gets_the_text_it_would_get_alone(session_of, runtime, temperature):
    spec = dataclasses.replace(LOOPED, maximum_context=40)
    session = session_of(spec, runtime, end_tokens=[7])
    prompts = ["abc", "a prompt that leaves room for five!", "seven 7"]
    alone = [session.generate(prompt, 20, temperature, seed=1) for prompt in prompts]
    assert session.generate(prompts, 20, temperature, seed=1) == alone
    assert len(set(map(len, alone))) > 1


def test_generation_stops_at_any_end_token(session_of, tmp_path):
    plain = lowering.Session(lowering.export(DENSE, tmp_path / "plain", random_weights=0))
    text = greedy(plain, "Hello", 12)
    session = session_of(end_tokens=[ord(text[9]) - 32, ord(text[4]) - 32])
    assert session.generate("Hello") == text[: min(text.index(text[9]), text.index(text[4]))]


def test_generation_stops_at_a_full_context_and_refuses_a_prompt_that_fills_it(session_of):
    session = session_of(dataclasses.replace(DENSE, maximum_context=12))
    assert len(session.generate("12345678", 99)) == 4
    with pytest.raises(lowering.LoweringError, match="12 tokens leaves no room"):
        session.generate("123456789012")
    assert session.generate("1", 0) == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1, 2]]}, "a prompt is text"),
        ({"prompt": "a", "max_new_tokens": -1}, "max_new_tokens"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused(session_of, arguments, message):
    with pytest.raises(lowering.LoweringError, match=message):
        session_of().generate(**arguments)


@pytest.mark.parametrize("spec", [WINDOWED, LOOPED])
@pytest.mark.parametrize("temperature", [0, 0.05])
def test_guessing_saves_passes_and_changes_no_text(session_of, passes, spec, temperature):
    session = session_of(spec)
    plain = session.generate("abcabc", 400, temperature, seed=0, guess=False)
    assert len(passes) == 400
    passes.clear()
    assert session.generate("abcabc", 400, temperature, seed=0) == plain
    assert len(passes) < 400 < sum(passes) - 6  # some guesses were right, and some wrong


@pytest.mark.parametrize("seed", range(5))
def test_guesses_that_always_miss_stay_within_the_allowance(seed):
    random = np.random.default_rng(seed)
    speculator, wasted = Speculator(random.integers(3, size=50).tolist()), 0
    for _ in range(3000):
        guesses = speculator.guess(16)
        speculator.append(random.choice([token for token in range(3) if [token] != guesses[:1]]))
        speculator.settle(len(guesses), 0)
        wasted += len(guesses)
    assert 0 < wasted <= 3000 * 0.07


def test_a_chat_runs_only_what_is_new_in_each_turn(session_of, passes):
    session = session_of(LOOPED)
    sequence, messages = session.sequence(), [{"role": "user", "content": "Hi"}]
    first = "".join(session.chat(messages, 30, sequence=sequence, guess=False))
    assert first == greedy(session, "<user>Hi<assistant>", 30)
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    passes.clear()
    second = "".join(session.chat(messages, 10, sequence=sequence))
    assert passes[0] == 1 + len("<user>More<assistant>")
    assert second == "".join(session.chat(messages, 10))
