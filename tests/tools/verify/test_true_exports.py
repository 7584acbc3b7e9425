from typing import get_args

import numpy as np
import pytest
from models import PARITY

import lowering
from lowering.choices import Precision
from lowering.rope import YarnScaling
from lowering.targets import TARGETS
from lowering.tools.verify.summary import summary
from lowering.tools.verify.verification import verify

FEATURES = {
    "qwen": {"query_key_value_bias": True, "query_key_norm": True, "tied_embeddings": True},
    "some windows": {
        "sliding_window": 5,
        "windowed_blocks": (1,),
        "architecture": "mistral",
        "loop_count": 1,
        "loop_window": None,
    },
    "odd sizes": {"model_width": 50, "head_width": 10, "feed_forward_bias": True},
    "feed-forward biases": {"feed_forward_bias": True},
    "three loops": {"loop_count": 3, "loop_window": 1, "rope_scaling": YarnScaling(4.0, 32)},
    "no room for steps": {"maximum_context": 9, "attention_output_bias": True},
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", get_args(Precision))
def test_a_true_export_passes(target, precision, looped_source, tmp_path):
    out = lowering.export(looped_source, tmp_path / "out", target, precision)
    if (target, precision) == ("cuda", "bf16"):
        with pytest.raises(lowering.LoweringError, match="computes in bfloat16"):
            verify(out, looped_source, provider="cpu")
        return
    report = verify(out, looped_source, tokens=40, threads=1)
    assert report.passed, summary(report)
    assert report.first_wrong_block is None
    assert report.notes == []
    (window,) = report.coverage.windows
    assert (window.passed, window.resolved) == (True, 2)


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_passes(feature, make_model, tmp_path):
    spec = make_model(**FEATURES[feature]).spec
    out = lowering.export(spec, tmp_path / "out", random_weights=3)
    report = verify(out, spec, random_weights=3, threads=1)
    assert report.passed, summary(report)


@pytest.mark.parametrize("precision", ["fp16", "int4"])
@pytest.mark.parametrize("feature", [name for name in FEATURES if name != "odd sizes"])
def test_each_feature_passes_in_float16(feature, precision, make_model, tmp_path):
    spec = make_model(**FEATURES[feature]).spec
    out = lowering.export(spec, tmp_path / "out", "cuda", precision, random_weights=3)
    report = verify(out, spec, random_weights=3, tokens=min(40, spec.maximum_context), threads=1)
    assert report.passed, summary(report)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
def test_a_channel_far_larger_than_the_rest_passes(precision, looped, tmp_path):
    table = looped.arrays["token_embedding.weight"].copy()
    table[::7, 5] = 3000
    scale = looped.arrays["blocks.1.attention_norm.scale"].copy()
    scale[9] = 30
    arrays = {"token_embedding.weight": table, "blocks.1.attention_norm.scale": scale}
    source = looped.changed(arrays).save(tmp_path / "source")
    report = verify(lowering.export(source, tmp_path / "out", "cpu", precision), source, threads=1)
    assert report.passed, summary(report)


def test_an_export_of_a_gguf_file_passes_against_the_same_model_as_a_folder(tmp_path):
    out = lowering.export(PARITY / "loop-small.gguf", tmp_path / "out")
    report = verify(out, PARITY / "loop-small", tokens=20, threads=1)
    assert report.passed, summary(report)


def test_quality_is_that_of_the_two_models_own_logits(looped, looped_source, forge, tmp_path):
    other = looped.changed(rope_theta=3000.0)
    out = forge(other, looped_source)
    quality = verify(out, looped_source, tokens=20, threads=1).quality

    exported = lowering.Session(out, threads=1)
    ids = np.random.default_rng(0).integers(70, size=20).tolist()
    sequence = exported.sequence()
    for _ in range(33):
        ids.append(int(sequence.feed(ids[len(sequence) :]).argmax()))
    true = lowering.Session(lowering.export(looped_source, tmp_path / "true"), threads=1)
    source, export = (session.logits([ids[:-1]])[0] for session in (true, exported))
    p, q = (np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) for x in (source, export))
    parts = np.flatnonzero(source.argmax(axis=1)[19:] != ids[20:])[0]

    assert quality.largest_logit_error == pytest.approx(np.abs(source - export).max(), 1e-3)
    assert quality.mean_kl == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), 1e-3)
    assert quality.top1_agreement == (p.argmax(axis=1) == q.argmax(axis=1)).mean()
    assert quality.first_greedy_difference.step == parts
    assert quality.first_greedy_difference.export_token == ids[20 + parts]
    for shares, perplexity in ((p, quality.source_perplexity), (q, quality.export_perplexity)):
        assert perplexity == pytest.approx(
            shares[range(19), ids[1:20]].prod(dtype=float) ** (-1 / 19), 1e-4
        )


def test_a_prompt_that_stays_inside_the_window_is_reported(looped_source, tmp_path):
    report = verify(
        lowering.export(looped_source, tmp_path / "out"), looped_source, tokens=8, threads=1
    )
    assert report.passed
    assert "NOT passed" in summary(report)
