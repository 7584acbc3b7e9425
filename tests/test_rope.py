import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lowering.errors import LoweringError
from lowering.readers.source import Config
from lowering.readers.validation import validated_spec
from lowering.rope import (
    LinearScaling,
    Llama3Scaling,
    PerPairScaling,
    YarnScaling,
    rotary_frequencies,
)

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def yarn(factor=4.0, context=4096, **settings):
    parameters = {"rope_type": "yarn", "original_max_position_embeddings": context}
    return YarnScaling(factor, context, **settings), {**parameters, "factor": factor, **settings}


SCALINGS = [
    (None, {"rope_type": "default"}),
    (LinearScaling(3.0), {"rope_type": "linear", "factor": 3.0}),
    (
        Llama3Scaling(32.0, 8192, 1.0, 4.0),
        {**LLAMA3, "factor": 32.0, "original_max_position_embeddings": 8192},
    ),
    yarn(),
    yarn(context=4),
    yarn(factor=0.5),
    yarn(factor=40.0, mscale=1.0, mscale_all_dim=0.7),
    yarn(mscale=0.7, mscale_all_dim=0.0),
    yarn(attention_factor=1.3, mscale=1.0, mscale_all_dim=0.7),
    yarn(beta_fast=4.0, beta_slow=2.0, truncate=False),
    yarn(beta_fast=2.0, beta_slow=2.0, truncate=False),
]


def spec_with(scaling):
    sizes = {"vocabulary_size": 8, "maximum_context": 8, "model_width": 4, "block_count": 1}
    sizes |= {"query_head_count": 1, "key_value_head_count": 1, "feed_forward_width": 4}
    return validated_spec(Config("spec.json", {**sizes, "rope_scaling": scaling}))


@pytest.mark.parametrize(("scaling", "parameters"), SCALINGS)
@pytest.mark.parametrize(("head_width", "theta"), [(10, 1e4), (64, 1e5), (100, 1e6), (128, 5e5)])
def test_frequencies_are_those_of_transformers(scaling, parameters, head_width, theta):
    config = LlamaConfig(
        head_dim=head_width,
        max_position_embeddings=1 << 17,
        rope_parameters={**parameters, "rope_theta": theta},
    )
    expected = LlamaRotaryEmbedding(config)

    frequencies, amplitude = rotary_frequencies(head_width, theta, scaling)

    assert frequencies.dtype == np.float32
    # torch's power is itself off by a last bit here and there.
    np.testing.assert_array_max_ulp(frequencies, expected.inv_freq.numpy(), 2)
    assert np.mean(frequencies == expected.inv_freq.numpy()) >= 0.8
    assert amplitude == pytest.approx(expected.attention_scaling, rel=1e-12)


def test_each_pair_is_slowed_by_its_own_divisor():
    frequencies, amplitude = rotary_frequencies(4, 16.0, PerPairScaling((2.0, 8.0)))
    assert (frequencies.tolist(), amplitude) == ([1 / 2, 1 / 32], 1)


def test_divisors_must_number_the_pairs():
    with pytest.raises(LoweringError, match="1 divisors, but a head of width 4 has 2 pairs"):
        rotary_frequencies(4, 16.0, PerPairScaling((2.0,)))


def test_yarn_needs_pairs_that_turn_at_different_speeds():
    with pytest.raises(LoweringError, match="rope_theta above 1"):
        rotary_frequencies(4, 1.0, YarnScaling(2.0, 8))


@pytest.mark.parametrize("scaling", [*(s for s, _ in SCALINGS[1:]), PerPairScaling((1.0, 2.0))])
def test_a_scaling_survives_json(scaling):
    assert spec_with(json.loads(json.dumps(asdict(scaling)))).rope_scaling == scaling


@pytest.mark.parametrize(
    ("scaling", "reason"),
    [
        (LinearScaling(0), r"factor \(0\)"),
        (LinearScaling(math.nan), r"factor \(nan\)"),
        (Llama3Scaling(8, -1, 1, 4), r"original_context \(-1\)"),
        (Llama3Scaling(8, 64, 4, 4), "not above the low one"),
        (YarnScaling(4, 64, beta_fast=0.5), "beta_fast is below beta_slow"),
        (YarnScaling(4, 64, attention_factor=math.inf), r"attention_factor \(inf\)"),
        (PerPairScaling((1.0, -2.0)), r"divisors.1 \(-2.0\)"),
        ({"kind": "linear", "factor": 2, "offset": 1}, "offset"),
        ({"kind": "dynamic", "factor": 2}, "dynamic"),
    ],
)
def test_a_bad_scaling_is_refused_by_validation(scaling, reason):
    with pytest.raises(LoweringError, match=f"spec.json: rope_scaling.*{reason}"):
        spec_with(scaling)
