"""Draft models. Time is simulated: it passes only in runs, by the costs that a test chooses."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interrupts import at_every_line
from models import DENSE, LOOPED, WINDOWED, drawn

import lowering
from lowering.runtime import draft_ledger, sequence
from lowering.runtime.drafting import Drafter
from lowering.runtime.sampling import Sampler, Sampling
from lowering.runtime.token_ids import shared_length

DENSE, LOOPED, WINDOWED = (
    dataclasses.replace(s, vocabulary_size=95) for s in (DENSE, LOOPED, WINDOWED)
)
HELLO = [{"role": "user", "content": "Hello"}]


@dataclasses.dataclass
class Clock:
    """Counts in steps of the model."""

    draft_step: float = 0.07
    guess: float = 0.03
    now: float = 0
    model_runs: list = dataclasses.field(default_factory=list)
    draft_runs: list = dataclasses.field(default_factory=list)

    def time(self, write, *arguments, **options):
        self.model_runs, self.draft_runs, start = [], [], self.now
        return "".join(write(*arguments, **options)), self.now - start


@pytest.fixture
def clock(monkeypatch):
    clock, feed = Clock(), sequence.feed_together

    def feed_and_count(sequences, rows, logits):
        first, rows = sequences[0], list(rows)
        count = len(first) - first.cached + len(rows[0])
        if first.engine.folder.name.startswith("draft"):
            clock.draft_runs.append(count)
            clock.now += clock.draft_step * (1 + 0.15 * (count - 1))
        else:
            clock.model_runs.append(count)
            clock.now += 1 + (clock.guess if count <= 17 else 0.09) * (count - 1)
        feed(sequences, rows, logits)

    monkeypatch.setattr(sequence, "feed_together", feed_and_count)
    monkeypatch.setattr(draft_ledger, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def export(talker, tmp_path):
    def make(name, spec=DENSE, weights=None, target="cpu", **options):
        checkpoint = talker(spec, weights, **options)
        folder = lowering.export(checkpoint, tmp_path / name, target)
        shutil.rmtree(checkpoint)
        return folder

    return make


def near(spec):
    """Weights that mostly pick the same tokens as `drawn(spec)`."""
    other = drawn(spec, 1)
    return {name: weight + 0.05 * other[name] for name, weight in drawn(spec).items()}


def sessions(model, draft):
    return lowering.Session(model, threads=1), lowering.Session(model, threads=1, draft=draft)


def noise(length, seed=0):
    return "".join(map(chr, np.random.default_rng(seed).integers(33, 127, length)))


@pytest.mark.parametrize(
    ("spec", "target"),
    [(DENSE, "cpu"), (WINDOWED, "cpu"), (LOOPED, "cpu"), (DENSE, "ort"), (DENSE, "onnx")],
    ids=["dense", "windowed", "looped", "ort", "onnx"],
)
def test_a_draft_saves_time_and_changes_no_text(export, clock, spec, target):
    plain, drafted = sessions(export("model", spec), export("draft", spec, near(spec), target))
    random, shares = np.random.default_rng(0), []
    for seed in range(8):
        options = {
            "temperature": [0.3, 1, 2, 0][seed % 4],
            "top_k": [None, 10][random.integers(2)],
            "top_p": random.choice([1, 0.8]),
            "min_p": random.choice([0, 0.1]),
            "repetition_penalty": [1.3, 1][seed > 4],
            "seed": seed,
        }
        prompt = noise(random.integers(1, 40), seed)
        wanted, before = clock.time(plain.generate, prompt, 60, **options)
        text, after = clock.time(drafted.generate, prompt, 60, **options)
        assert text == wanted
        shares.append(after / before)
    assert np.median(shares) < 0.6


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_perfect_draft_is_never_wrong_and_drafts_far(export, clock, temperature):
    _, drafted = sessions(export("model"), export("draft"))
    clock.time(drafted.generate, "a", 90, temperature, top_p=0.9, repetition_penalty=50, seed=0)
    assert sum(clock.model_runs) == 90
    assert max(clock.model_runs) > 8


def test_sampled_tokens_keep_the_model_s_distribution(export, clock):
    plain, drafted = sessions(export("model"), export("draft", weights=near(DENSE)))
    expected, seen, accepted = np.zeros(95), np.zeros(95), 0
    for seed in range(20):
        text, _ = clock.time(drafted.generate, "a", 100, 0.7, seed=seed)
        ids = plain.tokenizer.encode("a" + text)
        chances = np.exp(plain.logits([ids[:-1]])[0].astype(np.float64) / 0.7)
        chances /= chances.sum(axis=1, keepdims=True)
        ranked = np.argsort(chances)
        expected += np.take_along_axis(chances, ranked, 1).sum(axis=0)
        seen += (ranked == np.array(ids[1:])[:, None]).sum(axis=0)
        accepted += 100 - len(clock.model_runs)
    assert accepted > 1000
    assert np.abs((seen - expected).cumsum()).max() < 2.3 * np.sqrt(2000)


@pytest.mark.parametrize(("draft_step", "guess"), [(0.07, 0.03), (0.02, 0.3), (0.5, 0.03), (3, 0)])
def test_a_poor_draft_costs_under_five_percent(export, clock, draft_step, guess):
    clock.draft_step, clock.guess = draft_step, guess
    model, draft = export("model"), export("draft", weights=drawn(DENSE, 1))
    tried = 0
    for length, count, temperature in [(5, 30, 0.3), (1500, 20, 0.3), (900, 300, 0.3), (5, 400, 0)]:
        plain, drafted = sessions(model, draft)
        for seed in range(2):
            arguments = noise(length, seed), count, temperature
            wanted, before = clock.time(plain.generate, *arguments, seed=seed)
            text, after = clock.time(drafted.generate, *arguments, seed=seed)
            assert text == wanted
            assert after < 1.05 * before, (length, count, seed)
            tried += len(clock.draft_runs)
    assert tried or draft_step > 1


def test_replies_that_end_early_share_one_advance(export, clock):
    model = export("model", end_tokens=range(10))
    before, after = (
        sum(clock.time(one.generate, noise(60, i), 1024, 0.3, seed=i)[1] for i in range(40))
        for one in sessions(model, export("draft", weights=drawn(DENSE, 1)))
    )
    assert before < after < 1.05 * before


def test_a_draft_starts_at_the_end_of_a_long_prompt_and_reads_it_all_once_it_has_paid(
    export, clock
):
    plain, drafted = sessions(export("model", WINDOWED), export("draft", WINDOWED))
    wanted, before = clock.time(plain.generate, noise(1000), 300, 1, seed=0)
    text, after = clock.time(drafted.generate, noise(1000), 300, 1, seed=0)
    assert text == wanted
    assert after < 0.6 * before
    first, second = (count for count in clock.draft_runs if count > 50)
    assert first == 128
    assert second > 1000


def test_a_long_repeat_is_used_in_place_of_the_draft(export, clock):
    _, drafted = sessions(export("model"), export("draft"))
    period = drafted.tokenizer.encode(noise(30))
    sampler = Sampler(Sampling(), np.random.SeedSequence(0), period)
    drafter = Drafter(drafted._draft, drafted.sequence(), period, sampler, ())
    for _ in range(2):
        drafted._draft.ledger.costs.note_run(0, 1)
    text, counts = period * 10, []
    while text:
        clock.draft_runs.clear()
        guesses = drafter.guess(len(text) - 1)
        right = shared_length(guesses, text)
        for _ in range(right + 1):
            drafter.append(text.pop(0))
        drafter.settle(len(guesses), right)
        counts.append((right, len(clock.draft_runs)))
    assert counts[0][1] > 0
    assert counts[-11:-1] == [(16, 0)] * 10


def test_the_draft_reads_only_what_is_new_in_each_turn(export, clock):
    plain, drafted = sessions(export("model"), export("draft", weights=near(DENSE)))
    kept, options = drafted.sequence(), {"max_new_tokens": 60, "temperature": 1, "seed": 0}
    first, _ = clock.time(drafted.chat, HELLO, sequence=kept, **options)
    longer = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    for messages in (longer, longer, HELLO):
        text, _ = clock.time(drafted.chat, messages, sequence=kept, **options)
        assert len(clock.model_runs) < 40
        assert max(clock.draft_runs) < 45
        assert text == "".join(plain.chat(messages, **options))


def test_a_draft_with_a_shorter_context_stops_when_that_is_full(export, clock):
    short = dataclasses.replace(DENSE, maximum_context=40)
    plain, drafted = sessions(export("model"), export("draft", short))
    text, _ = clock.time(drafted.generate, "a", 80, 2, seed=0)
    assert 40 <= len(clock.model_runs) < 55
    assert text == plain.generate("a", 80, 2, seed=0)


@pytest.mark.parametrize(("model_rows", "draft_rows"), [(95, 104), (104, 95)])
def test_vocabularies_may_differ_in_padding(export, clock, model_rows, draft_rows):
    def padded(name, rows):
        weights = drawn(dataclasses.replace(DENSE, vocabulary_size=104))
        weights = {key: one[:rows] if len(one) == 104 else one for key, one in weights.items()}
        return export(name, dataclasses.replace(DENSE, vocabulary_size=rows), weights)

    plain, drafted = sessions(padded("model", model_rows), padded("draft", draft_rows))
    options = {"temperature": 2, "repetition_penalty": 1.2, "seed": 0}
    text, _ = clock.time(drafted.generate, "a", 200, **options)
    assert len(clock.model_runs) < 130
    assert text == plain.generate("a", 200, **options)
    assert (len(text) < 200) == (model_rows > 95)


def test_another_tokenizer_is_refused_with_what_differs(export):
    model, draft = export("model"), export("draft")
    tokenizer = json.loads((file := draft / "tokenizer.json").read_text())
    file.write_text(json.dumps(tokenizer))
    lowering.Session(model, draft=draft)  # the same tokens in other bytes
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["zz"] = vocabulary.pop("!")
    del vocabulary["~"]
    file.write_text(json.dumps(tokenizer))
    message = (
        "draft cannot draft for .*model, as its tokenizer.json .* 2 of the ids: "
        "id 1 is 'zz' in the draft and '!' in the model; id 94 is unused in the draft"
    )
    with pytest.raises(lowering.LoweringError, match=message):
        lowering.Session(model, draft=draft)


@pytest.mark.parametrize(
    ("target", "kernels", "cause"), [("ort", True, "not exact"), ("cpu", False, "our kernels")]
)
def test_a_model_whose_text_could_change_refuses_a_draft(export, target, kernels, cause):
    model = export("model", target=target)
    with pytest.raises(lowering.LoweringError, match=f"cannot use a draft.*{cause}"):
        lowering.Session(model, kernels=kernels, draft=model)


def test_without_guesses_the_draft_is_unused_and_a_batch_can_run(export, clock):
    plain, drafted = sessions(export("model"), export("draft"))
    clock.time(drafted.generate, "a", 30, guess=False)
    assert (clock.model_runs, clock.draft_runs) == ([1] * 30, [])
    with pytest.raises(lowering.LoweringError, match="cannot use the session's draft"):
        drafted.generate(["a", "b"])
    assert drafted.generate(["a", "b"], guess=False) == plain.generate(["a", "b"])


def test_a_chat_goes_on_after_an_interrupt_at_any_line(export, clock):
    plain, drafted = sessions(export("model", LOOPED), export("draft", LOOPED, near(LOOPED)))

    def reply(kept, session=drafted):
        return "".join(session.chat(HELLO, 12, 1, kept, seed=0))

    kept_alive = []  # as Python ignores an interrupt while it frees a sequence

    def prepare():
        kept_alive.append(drafted.sequence())
        return kept_alive[-1]

    drafted.generate("a", 100, 1, seed=0)
    wanted, files = reply(None, plain), draft_ledger.__file__.removesuffix("_ledger.py")
    stops = 0
    for kept in at_every_line(prepare, reply, files=files):
        stops += 1
        assert clock.time(reply, kept)[0] == wanted
        assert clock.draft_runs
    assert stops > 100


def test_threads_share_a_session_and_its_draft(export, clock):
    plain, drafted = sessions(export("model"), export("draft", weights=near(DENSE)))
    wanted = [plain.generate("a", 100, 1, seed=seed) for seed in range(8)]
    clock.draft_runs.clear()
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: drafted.generate("a", 100, 1, seed=seed), range(8)))
    assert texts == wanted
    assert clock.draft_runs
