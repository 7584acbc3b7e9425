import numpy as np
import pytest
from models import PARITY, expected, reference_logits

from lowering.readers.loading import open_source, source_weights
from lowering.rope import (
    LinearScaling,
    Llama3Scaling,
    PerPairScaling,
    YarnScaling,
    rotary_frequencies,
)
from lowering.tools.verify import operations as module
from lowering.tools.verify.rotary import speeds_and_amplitude
from lowering.weights.lazy import Weight


@pytest.mark.parametrize("name", ["loop-small", "riftco-small"])
def test_reference_gives_an_independent_runtimes_logits_from_small_pieces(name, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_ELEMENTS", 700)
    monkeypatch.setattr(module, "_TOKENS_AT_ONCE", 13)
    opened, spec = open_source(PARITY / name)
    largest = 0

    def watched(weight):
        def rows(start, stop):
            nonlocal largest
            largest = max(largest, (values := weight.rows(start, stop)).size)
            return values

        return Weight(weight.shape, weight.dtype, rows)

    weights = {name: watched(weight) for name, weight in source_weights(opened, spec).items()}
    ids, true = expected(name)
    actual = reference_logits(spec.decoder(), module.Operations(weights), ids[0].tolist())
    np.testing.assert_allclose(actual, true[0], atol=1e-4)
    assert 0 < largest <= 700


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        LinearScaling(4.0),
        Llama3Scaling(8.0, 256, 1.0, 4.0),
        YarnScaling(4.0, 512),
        YarnScaling(4.0, 512, truncate=False, attention_factor=1.5),
        YarnScaling(40.0, 4096, mscale=1.0, mscale_all_dim=0.7),
        YarnScaling(0.5, 4),
        PerPairScaling(tuple(np.linspace(1, 8, 12))),
    ],
)
def test_rotary_speeds_agree_with_the_builders_to_float32_rounding(scaling, looped):
    spec = looped.changed(head_width=24, rope_theta=5e5, rope_scaling=scaling).spec
    speeds, amplitude = speeds_and_amplitude(spec.attention(0).rope, 1)
    built_speeds, built_amplitude = rotary_frequencies(24, 5e5, scaling)
    np.testing.assert_allclose(speeds, built_speeds, rtol=1e-6)
    assert amplitude == pytest.approx(built_amplitude)
