import numpy as np
import onnx_ir as ir
import onnxruntime

from lowering.graph.editing import add_input
from lowering.graph.writer import GraphWriter
from lowering.ops.model.linear import LINEAR
from lowering.ops.model.loss import CROSS_ENTROPY
from lowering.ops.record import Type
from lowering.passes.checks.verify_graph import verify_graph
from lowering.passes.differentiate import differentiate
from lowering.passes.inline_bodies import inline_bodies

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 4), np.float32)
TARGETS = RANDOM.integers(4, size=(2, 3))
A, B = RANDOM.standard_normal((2, 4, 4), np.float32)
BIAS = RANDOM.standard_normal(4, np.float32)


def differentiated(logits, weights):
    g = GraphWriter("small")
    x = add_input(g.graph, "x", Type(ir.DataType.FLOAT, ("batch", "tokens", 4)))
    model = g.finish(g(CROSS_ENTROPY, logits(g, x), g.input("targets", "batch", "tokens")))
    differentiate(model, weights)
    verify_graph(model)
    return model


def gradients(model):
    inline_bodies(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": X, "targets": TARGETS})[1:]


def logits_gradient(logits):
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    return (probabilities - np.eye(4)[TARGETS]) / TARGETS.size


def outer(d, x):
    return np.einsum("bto,bti->oi", d, x)


def test_a_weight_that_is_used_twice_adds_up_both_gradients():
    def logits(g, x):
        return g(LINEAR, g(LINEAR, x, g.constant("a", A)), g.constant("a", A))

    (gradient,) = gradients(differentiated(logits, ["a"]))
    d = logits_gradient(X @ A.T @ A.T)
    np.testing.assert_allclose(gradient, outer(d, X @ A.T) + outer(d @ A, X), atol=1e-5)


def test_a_residual_passes_its_gradient_on_and_a_bias_sums_it():
    def logits(g, x):
        y = g("Add", g(LINEAR, x, g.constant("a", A)), g.constant("bias", BIAS))
        return g("Add", y, g(LINEAR, y, g.constant("b", B)))

    for_a, for_bias = gradients(differentiated(logits, ["a", "bias"]))
    y = X @ A.T + BIAS
    d = logits_gradient(y + y @ B.T) @ (np.eye(4) + B)
    np.testing.assert_allclose(for_a, outer(d, X), atol=1e-5)
    np.testing.assert_allclose(for_bias, d.sum((0, 1)), atol=1e-5)


def test_the_backward_pass_stops_at_the_first_weight_that_is_wanted():
    def logits(g, x):
        return g(LINEAR, g(LINEAR, x, g.constant("a", A)), g.constant("b", B))

    def products(weights):
        return [node.op_type for node in differentiated(logits, weights).graph].count(
            "LinearGradient"
        )

    assert (products(["a"]), products(["b"])) == (2, 1)
