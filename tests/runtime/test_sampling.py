import math

import numpy as np
import pytest

from lowering.errors import LoweringError
from lowering.runtime.sampling import Sampler, Sampling

DRAWS = 4000


def chances(logits, sampling):
    """The definition, with a full sort and in float64."""
    order = np.argsort(-logits)[: sampling.top_k]
    kept = np.exp(logits[order].astype(np.float64) / sampling.temperature)
    kept /= kept.sum()
    kept[kept.cumsum() - kept >= sampling.top_p] = 0
    result = np.zeros(logits.size)
    result[order] = kept / kept.sum()
    return result


def picks(logits, sampling, count, seed=0):
    random = np.random.default_rng(seed)
    return [sampling.pick(np.asarray(logits, np.float32), random) for _ in range(count)]


@pytest.mark.parametrize("size", [9, 1301])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.5),
        Sampling(2.0, top_k=5),
        Sampling(1.0, top_k=5000),
        Sampling(1.5, top_p=0.8),
        Sampling(4.0, top_p=0.3),
        Sampling(3.0, top_k=6, top_p=0.6),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_the_definition_says(sampling, size):
    logits = np.random.default_rng(size).normal(0, 2, size).astype(np.float32)
    expected = chances(logits, sampling)
    seen = np.bincount(picks(logits, sampling, DRAWS), minlength=size) / DRAWS
    assert not seen[expected == 0].any()
    # By the Dvoretzky-Kiefer-Wolfowitz bound, a right sampler passes this 99.99% of the time.
    for order in (np.arange(size), np.argsort(logits)):
        assert np.abs((seen - expected)[order].cumsum()).max() < 2.3 / math.sqrt(DRAWS)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1e-30),
        Sampling(5e-324, top_p=0.9),
        Sampling(5.0, top_k=1),
        Sampling(1e300, top_p=1e-300),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_the_narrowest_settings_pick_the_likeliest_token(sampling):
    random = np.random.default_rng(0)
    for size in (1, 2, 511, 512, 513, 1025, 300_001):
        logits = random.normal(0, 30, size).astype(np.float32)
        for likeliest in (0, random.integers(size), size - 1):
            logits[likeliest] = logits.max() + 1
            assert sampling.pick(logits, random) == likeliest


@pytest.mark.filterwarnings("error")
def test_logits_at_the_ends_of_float32_do_not_overflow():
    assert set(picks([-3e38, 3e38, 0, 3e38], Sampling(0.5), 50)) == {1, 3}


@pytest.mark.parametrize("sampling", [Sampling(1.0, top_k=1), Sampling(1.0, top_p=0.01)], ids=str)
def test_tokens_that_tie_at_the_cut_are_all_kept(sampling):
    assert set(picks([1, 2, 2, 1.5], sampling, 50)) == {1, 2}


def test_a_seed_repeats_its_tokens_and_leaves_the_logits_alone():
    logits = np.linspace(0, 1, 1000, dtype=np.float32)
    logits.flags.writeable = False
    sampling = Sampling(0.7, top_p=0.9)
    assert picks(logits, sampling, 20) == picks(logits, sampling, 20)
    assert picks(logits, sampling, 20) != picks(logits, sampling, 20, seed=1)


@pytest.mark.parametrize("limit", [{}, {"top_k": 40}, {"top_p": 0.9}], ids=str)
def test_a_draft_s_logits_mostly_foresee_the_token_and_know_when(limit):
    random, sampling = np.random.default_rng(0), Sampling(1.0, **limit)
    sampler, results = Sampler(sampling, np.random.SeedSequence(0), [0]), []
    for _ in range(400):
        logits = random.normal(0, 3, 3000).astype(np.float32)
        draft = logits + random.normal(0, 0.5, 3000).astype(np.float32)
        token, confidence = sampler.foresee(draft, after=[1])
        sampler.pick(logits)
        best = np.minimum(chances(logits, sampling), chances(draft, sampling)).sum()
        results.append((token == sampler.pick(logits), confidence, best))
    same, confidence, best = np.transpose(results)
    assert same.mean() > 0.85 * best.mean()
    assert same[confidence > 0.6].mean() > same[confidence < 0.6].mean() + 0.1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, top_k=2, top_p=0.5)], ids=str)
def test_no_token_is_picked_from_logits_that_are_not_finite(sampling, value):
    with pytest.raises(LoweringError, match="NaN or infinite logits"):
        picks([0, value, 1], sampling, 1)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("temperature", [-0.1, math.nan, math.inf, "1", None]),
        ("top_k", [0, -1, 2.5, math.nan]),
        ("top_p", [0, -0.5, 1.01, math.nan, None]),
    ],
)
def test_bad_settings_are_refused_by_name(field, values):
    for value in values:
        with pytest.raises(LoweringError, match=rf"{field} \({value!r}\) must"):
            Sampling(**{field: value})
