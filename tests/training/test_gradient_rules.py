"""Each op's gradient body against finite differences of its own body."""

from dataclasses import replace

import numpy as np
import pytest
from one_op import one_op_session, run_op, types_of

from lowering.ops.backward import backward, differentiated
from lowering.ops.catalog import OPS
from lowering.ops.model.linear import EMBEDDING
from lowering.ops.model.loss import CROSS_ENTROPY
from lowering.ops.record import Case
from lowering.ops.samples import normal

DIFFERENTIABLE = sorted(name for name, op in OPS.items() if op.gradient)
STEP = 2.0**-6


def in_float32(case):
    floats = [t.dtype.is_floating_point() for t in types_of(case.inputs)]
    inputs = [x.astype(np.float32) if f else x for x, f in zip(case.inputs, floats, strict=True)]
    return replace(case, inputs=inputs)


def slope(session, inputs, place, direction):
    """Of the output along `direction`, by the five-point rule."""

    def output(distance):
        feeds = {f"in{i}": x for i, x in enumerate(inputs)}
        feeds[f"in{place}"] = inputs[place] + np.float32(distance) * direction
        return session.run(None, feeds)[0].astype(np.float64)

    near, far = output(STEP) - output(-STEP), output(2 * STEP) - output(-2 * STEP)
    return (8 * near - far) / (12 * STEP)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_rule_agrees_with_finite_differences(name, seed):
    op, random = OPS[name], np.random.default_rng(seed)
    case = in_float32(backward(op).sample(random))
    d, *inputs = case.inputs
    gradients = run_op(backward(op), case, kernels=False)
    session = one_op_session(op, replace(case, inputs=inputs), kernels=False)
    for place, gradient in zip(differentiated(op, types_of(inputs)), gradients, strict=True):
        assert gradient.shape == inputs[place].shape
        # Steps in proportion to the values never cross zero, where a norm of one channel jumps.
        direction = inputs[place] * normal(random, *gradient.shape)
        terms = d * slope(session, inputs, place, direction)
        tolerance = 1e-3 * np.linalg.norm(terms.ravel()) + 2e-5 * np.linalg.norm(d.ravel())
        predicted = np.sum(gradient * direction, dtype=np.float64)
        assert predicted == pytest.approx(terms.sum(), abs=tolerance)


def test_a_token_that_repeats_adds_up_every_one_of_its_rows():
    d, ids = np.ones((4, 2000, 64), np.float32), np.ones((4, 2000), np.int64)
    case = Case([d, ids, np.zeros((3, 64), np.float32)])
    (gradient,) = run_op(backward(EMBEDDING), case, kernels=False)
    np.testing.assert_array_equal(gradient, np.tile([[0], [8000], [0]], 64))


def test_cross_entropy_is_the_mean_over_the_targets_that_count():
    logits = np.log(np.array([[[1, 3], [1, 1], [9, 1]]], np.float32))
    (loss,) = run_op(CROSS_ENTROPY, Case([logits, np.array([[1, -100, 1]])]), kernels=False)
    assert loss == pytest.approx(-(np.log(3 / 4) + np.log(1 / 10)) / 2)
