from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_decoder import arrays_of, as_weight, model_of, small_spec

from lowering.errors import LoweringError
from lowering.quantizer.importance import Importance
from lowering.targets import TARGETS
from lowering.targets.pipeline import lower
from lowering.weights.lazy import FLOAT32

SPEC = small_spec(block_count=2)


def importance_of(matrix, arrays, spec=SPEC):
    return Importance(model_of(spec, arrays).graph).of(matrix, arrays[matrix].shape[1])


def test_importance_is_the_inputs_mean_square_over_its_median_plus_a_floor():
    arrays = arrays_of(SPEC)
    table = arrays["token_embedding.weight"]
    table[:] = np.sign(table) * np.linspace(1, 2, 96)  # every token gives the same squares
    squares = (table[0] * arrays["blocks.0.attention_norm.scale"]) ** 2
    found = importance_of("blocks.0.attention.key.weight", arrays)
    np.testing.assert_allclose(found, squares / np.median(squares) + 0.3, rtol=1e-5)


@pytest.mark.parametrize(
    ("enlarged", "reader", "channels"),
    [
        ("blocks.1.feed_forward_norm.scale", "blocks.1.feed_forward.gate.weight", [5]),
        ("blocks.1.feed_forward.up.weight", "blocks.1.feed_forward.down.weight", [5]),
        ("blocks.1.attention.value.weight", "blocks.1.attention.output.weight", [5, 24 + 5]),
        ("blocks.0.feed_forward.down.weight", "language_model_head.weight", [5]),
    ],
)
def test_a_large_channel_is_found_wherever_it_comes_from(enlarged, reader, channels):
    arrays = arrays_of(SPEC)
    arrays[enlarged][5] *= 1000
    assert np.flatnonzero(importance_of(reader, arrays) > 1e4).tolist() == channels


def test_a_channel_that_is_large_only_in_a_later_loop_counts():
    spec = small_spec(architecture="iquestloopcoder", loop_count=2, loop_window=4)
    arrays = arrays_of(spec)
    arrays["blocks.0.feed_forward.down.weight"][5] *= 100
    found = importance_of("blocks.0.attention.query.weight", arrays, spec)
    assert np.flatnonzero(found > 100).tolist() == [5]


def test_a_table_that_is_only_looked_up_has_even_importance():
    assert (importance_of("token_embedding.weight", arrays_of(SPEC)) == 1).all()


@pytest.mark.parametrize("factor", [0, 1e30])
def test_silent_or_overflowing_activations_give_usable_numbers(factor):
    arrays = arrays_of(SPEC)
    arrays["blocks.0.feed_forward_norm.scale"] *= factor
    found = importance_of("blocks.0.feed_forward.down.weight", arrays)
    assert np.isfinite(found).all()
    assert (found > 0).all()


def test_later_passes_and_the_order_of_asking_change_nothing():
    arrays, matrix = arrays_of(SPEC), "blocks.0.feed_forward.down.weight"
    model = model_of(SPEC, arrays)
    importance = Importance(model.graph)
    lower(model, TARGETS["cpu"], "keep")
    importance.of("language_model_head.weight", 96)
    np.testing.assert_array_equal(importance.of(matrix, 256), importance_of(matrix, arrays))


def test_a_refused_weight_reaches_every_thread_that_needs_it_and_no_other():
    def refuse(values):
        raise LoweringError("a damaged weight")

    arrays, damaged = arrays_of(SPEC), "blocks.1.attention.query.weight"
    arrays[damaged] = as_weight(arrays[damaged]).mapped(refuse, FLOAT32)
    importance = Importance(model_of(SPEC, arrays).graph)
    assert importance.of("blocks.0.feed_forward.down.weight", 256).shape == (256,)
    with ThreadPoolExecutor(3) as threads:
        jobs = [threads.submit(importance.of, "language_model_head.weight", 96) for _ in range(3)]
    assert [str(job.exception()) for job in jobs] == ["a damaged weight"] * 3
