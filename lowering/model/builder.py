"""A Spec as a graph: the model's mathematics, with no cache and nothing of any target's."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from lowering.graph.writer import GraphWriter
from lowering.model.spec import Spec
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.model.positions import ROTARY_TABLE
from lowering.ops.model.rowwise import RMS_NORM, ROTARY, SWIGLU
from lowering.rope import rotary_frequencies
from lowering.weights.lazy import Weight


def build_graph(spec: Spec, weights: Mapping[str, Weight]) -> ir.Model:
    """Both have been validated. Loops are unrolled, and share their initializers."""
    return _Builder(spec, weights).decoder()


class _Builder:
    def __init__(self, spec: Spec, weights: Mapping[str, Weight]) -> None:
        self.spec = spec
        self.g = g = GraphWriter(spec.architecture, weights)
        g.graph.metadata_props["maximum_context"] = str(spec.maximum_context)
        self.ids = g.input("input_ids", "batch", "tokens")
        self.mask = g.input("attention_mask", "batch", "columns")
        positions = g.input("position_ids", "batch", "tokens")

        speeds, amplitude = rotary_frequencies(
            spec.width_per_head, spec.rope_theta, spec.rope_scaling
        )
        frequencies = g.constant("rotary_frequencies", speeds)
        table = g.node(ROTARY_TABLE, positions, frequencies, amplitude=float(amplitude))
        self.cos, self.sin = table.outputs
        self.first_loop: dict[int, tuple[Value, Value]] = {}  # each block's keys and values

    def decoder(self) -> ir.Model:
        g, spec = self.g, self.spec
        x = g(EMBEDDING, self.ids, g.matrix("token_embedding.weight"))
        x.name = "token_embedding.output"
        for loop in range(spec.loop_count):
            for block in range(spec.block_count):
                g.place = {"loop": str(loop), "block": str(block)}
                x = g("Add", x, self.attention(x, loop, block))
                x = g("Add", x, self.feed_forward(x, block))
                x.name = f"loops.{loop}.blocks.{block}.output"
        g.place = {}
        head = "token_embedding" if spec.tied_embeddings else "language_model_head"
        return g.finish(self.project(self.norm(x, "final_norm"), head))

    def attention(self, x: Value, loop: int, block: int) -> Value:
        g, spec, name = self.g, self.spec, f"blocks.{block}.attention"
        x = self.norm(x, f"{name}_norm")
        query, key, value = (self.project(x, f"{name}.{n}") for n in ("query", "key", "value"))
        if spec.query_key_norm:
            query, key = self.norm(query, f"{name}.query_norm"), self.norm(key, f"{name}.key_norm")
        query = g(ROTARY, query, self.cos, self.sin, head_count=spec.query_head_count)
        key = g(ROTARY, key, self.cos, self.sin, head_count=spec.key_value_head_count)
        keys = g(SPLIT_HEADS, key, head_count=spec.key_value_head_count)
        values = g(SPLIT_HEADS, value, head_count=spec.key_value_head_count)

        attended = g(
            ATTENTION, query, keys, values, self.mask, window=spec.window(loop, block) or 0
        )
        if loop == 0:
            self.first_loop[block] = keys, values
        else:
            everything = g(ATTENTION, query, *self.first_loop[block], self.mask, window=0)
            attended = self.blend(everything, attended, self.gate(query, block))
        return self.project(attended, f"{name}.output")

    def gate(self, query: Value, block: int) -> Value:
        """sigmoid(dot(query[h], weight[h]) + bias[h]), for each token and head h."""
        g, name = self.g, f"blocks.{block}.loop_gate"
        products = g("Mul", self.by_head(query), g.floats(f"{name}.weight"))
        dots = g("ReduceSum", products, g.integers(3), keepdims=0)
        return g("Sigmoid", g("Add", dots, g.floats(f"{name}.bias")))

    def blend(self, a: Value, b: Value, gate: Value) -> Value:
        """gate * a + (1 - gate) * b, head by head."""
        g, heads = self.g, self.spec.query_head_count
        share = g("Reshape", gate, g.integers(0, 0, heads, 1))
        rest = g("Sub", g.constant("one", np.array(1, np.float32)), share)
        mixed = g("Add", g("Mul", share, self.by_head(a)), g("Mul", rest, self.by_head(b)))
        return g("Reshape", mixed, g.integers(0, 0, heads * self.spec.width_per_head))

    def by_head(self, x: Value) -> Value:
        shape = self.g.integers(0, 0, self.spec.query_head_count, self.spec.width_per_head)
        return self.g("Reshape", x, shape)

    def feed_forward(self, x: Value, block: int) -> Value:
        name = f"blocks.{block}.feed_forward"
        x = self.norm(x, f"{name}_norm")
        hidden = self.g(SWIGLU, self.project(x, f"{name}.gate"), self.project(x, f"{name}.up"))
        return self.project(hidden, f"{name}.down")

    def norm(self, x: Value, name: str) -> Value:
        scale = self.g.floats(f"{name}.scale")
        return self.g(RMS_NORM, x, scale, epsilon=self.spec.rms_norm_epsilon)

    def project(self, x: Value, name: str) -> Value:
        g = self.g
        y = g(LINEAR, x, g.matrix(f"{name}.weight"))
        return g("Add", y, g.floats(f"{name}.bias")) if f"{name}.bias" in g.weights else y
