"""The passes that fuse a product on panels with its norm, and with its residual."""

import dataclasses
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
from loud_channels import with_loud_channels
from models import DENSE, LOOPED, drawn
from small_decoder import as_weight, model_of

import lowering
from lowering.exporting import exporter
from lowering.model.spec import BaseSpec
from lowering.passes.fusions.fuse_normed_products import fuse_normed_products
from lowering.passes.fusions.fuse_residuals import fuse_residuals
from lowering.quantizer.rows import quantize
from lowering.readers.families.granite import GraniteSpec
from lowering.targets import TARGETS, cpu
from lowering.targets.pipeline import lower
from lowering.weights.layouts import Layout
from lowering.weights.lazy import BFLOAT16

IDS = np.random.default_rng(0).integers(97, size=30).tolist()
THREE = dataclasses.replace(DENSE, block_count=3)
BIASED = dataclasses.replace(
    THREE, query_key_value_bias=True, attention_output_bias=True, feed_forward_bias=True
)
_SIZES = {field.name: getattr(THREE, field.name) for field in dataclasses.fields(BaseSpec)}
MULTIPLIED = GraniteSpec(**_SIZES | {"architecture": "granite"}, residual_multiplier=0.3)
KEY, UP = "blocks.0.attention.key.weight", "blocks.0.feed_forward.up.weight"
FUSED = "QueryKeyValue", "GateUp", "Residual"


def as_codes(values, bits=4):
    return quantize(as_weight(values), Layout(bits), lambda: np.ones(values.shape[1], "f"), "")


def weights_for(spec, kind):
    """`Quantized` products read a source's own codes."""
    return {
        name: as_codes(values)
        if kind == "Quantized" and "loop_gate" not in name and values.ndim == 2
        else as_weight(values)
        for name, values in drawn(spec).items()
    }


def ops_of(spec, weights, kind="Panel", block=0):
    model = model_of(spec, weights)
    lower(model, TARGETS["cpu"], "int4" if kind == "Rotated" else "keep")
    return Counter(n.op_type for n in model.graph if n.metadata_props.get("block") == str(block))


def fused_counts(ops, kind="Panel"):
    return [ops[kind + name] for name in FUSED]


@pytest.mark.parametrize("kind", ["Panel", "Quantized", "Rotated"])
def test_a_block_has_four_products_and_no_norm_or_sum_beside_them(kind):
    ops = ops_of(THREE, weights_for(THREE, kind), kind)
    assert fused_counts(ops, kind) == [1, 1, 2]
    assert not ops.keys() & {"RMSNorm", "SwiGLU", "Add", f"{kind}Linear"}


def test_a_norm_whose_query_alone_is_trimmed_is_left():
    ops = ops_of(THREE, drawn(THREE), block=2)
    assert fused_counts(ops) == [0, 1, 2]
    assert (ops["RMSNorm"], ops["PanelLinear"]) == (1, 3)


@pytest.mark.parametrize(("matrix", "counts"), [(KEY, [0, 1, 2]), (UP, [1, 0, 2])])
def test_a_norm_whose_readers_have_different_layouts_is_left(matrix, counts):
    arrays = drawn(THREE)
    assert fused_counts(ops_of(THREE, arrays | {matrix: arrays[matrix].astype(BFLOAT16)})) == counts
    assert fused_counts(ops_of(THREE, arrays | {matrix: as_codes(arrays[matrix])})) == counts
    codes = weights_for(THREE, "Quantized") | {matrix: as_codes(arrays[matrix], 8)}
    assert fused_counts(ops_of(THREE, codes), "Quantized") == counts


@pytest.mark.parametrize(("spec", "counts"), [(BIASED, [1, 0, 0]), (MULTIPLIED, [1, 1, 0])])
def test_nothing_is_fused_across_a_bias_or_a_multiplier(spec, counts):
    assert fused_counts(ops_of(spec, drawn(spec))) == counts


def test_a_norm_with_separated_channels_is_left():
    ops = ops_of(*with_loud_channels("attention", 1000, 0), "Rotated")
    assert (ops["RotatedQueryKeyValue"], ops["RMSNorm"]) == (0, 1)


@pytest.mark.parametrize(
    ("maker", "counts"), [("RMSNorm", [0, 0, 2]), ("PanelLinear", [1, 0, 0])], ids=str
)
def test_a_value_that_is_an_output_is_not_fused_away(maker, counts, monkeypatch):
    model = model_of(THREE, drawn(THREE))
    with monkeypatch.context() as patch:
        leave_unfused(patch)
        lower(model, TARGETS["cpu"], "keep")
    first = [node for node in model.graph if node.metadata_props.get("block") == "0"]
    model.graph.outputs.extend(node.outputs[0] for node in first if node.op_type == maker)
    fuse_normed_products(model)
    fuse_residuals(model)
    ops = Counter(n.op_type for n in model.graph if n.metadata_props.get("block") == "0")
    assert fused_counts(ops) == counts


def leave_unfused(patch):
    for name in ("fuse_normed_products", "fuse_residuals"):
        patch.setattr(cpu, name, lambda model: None)


@pytest.mark.parametrize("kind", ["Panel", "Quantized", "Rotated"])
@pytest.mark.parametrize(
    "spec", [THREE, LOOPED, BIASED, MULTIPLIED], ids=["dense", "looped", "biased", "multiplied"]
)
def test_fusing_keeps_the_logits(spec, kind, tmp_path, monkeypatch):
    """Bodies do not round their inputs, so there the two graphs must agree closely."""

    def logits(name, fused):
        precision = "int4" if kind == "Rotated" else "keep"
        out = lowering.export(spec, tmp_path / name, "cpu", precision, random_weights=0)
        ops = {node.op_type for node in ir.load(out / "model.onnx").graph}
        assert (f"{kind}QueryKeyValue" in ops) == fused
        return [lowering.Session(out, threads=1, kernels=k).logits([IDS])[0] for k in (False, True)]

    monkeypatch.setattr(exporter, "source_weights", lambda *_: weights_for(spec, kind))
    bodies, kernels = logits("fused", True)
    leave_unfused(monkeypatch)
    plain_bodies, plain_kernels = logits("unfused", False)
    np.testing.assert_allclose(bodies, plain_bodies, atol=1e-5)
    noise = np.linalg.norm(plain_kernels - plain_bodies)
    assert np.linalg.norm(kernels - plain_bodies) < 1.5 * noise
