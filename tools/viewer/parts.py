"""The main parts of a block, and of the model around the blocks."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from lowering.tools.viewer.figure import Box, BoxKind
from lowering.tools.viewer.snapshot import Node, Tensor
from lowering.tools.viewer.structure import name_in_block
from lowering.tools.viewer.viewed_model import ViewedModel

EMBEDDING, HEAD, PROJECTIONS = "Embedding", "Head", "Query, key, value"
OUTPUT, FEED_FORWARD, GATE, BLEND = "Output projection", "Feed-forward", "LoopGate", "GatedResidual"
GATING, BLENDING = "g, for each token and head", "g · global + (1 − g) · local"

# The first prefix that fits a weight's name decides.
_PARTS = {
    "attention.output": OUTPUT,
    "attention": PROJECTIONS,
    "feed_forward": FEED_FORWARD,
    "loop_gate": GATE,
    "final_norm": HEAD,
    "language_model_head": HEAD,
    "token_embedding": EMBEDDING,
}

# The Spec's fields that shape each part. A part is marked when one of them is at fault.
_HEADS = {"query_head_count", "key_value_head_count", "head_width"}
_FIELDS = {
    EMBEDDING: {"vocabulary_size", "model_width"},
    PROJECTIONS: {"model_width", "rope_theta", "rope_scaling", "rms_norm_epsilon", *_HEADS},
    OUTPUT: {"model_width"},
    FEED_FORWARD: {"model_width", "feed_forward_width", "rms_norm_epsilon"},
    HEAD: {"vocabulary_size", "model_width", "rms_norm_epsilon", "tied_embeddings"},
}
_ATTENTION_FIELDS = {"sliding_window", "windowed_blocks", "maximum_context", *_HEADS}


def kind_of(node: Node) -> BoxKind:
    return "attention" if node.is_attention else "loop" if node.op in (GATE, BLEND) else "op"


def reach(attention: Node) -> str:
    return f"window of {attention.window}" if attention.window else "whole context"


def module_part(weight: Tensor) -> str | None:
    name = name_in_block(weight)
    return next((part for prefix, part in _PARTS.items() if name.startswith(prefix)), None)


def parts_of(nodes: list[Node]) -> dict[str, str]:
    """Each node's part, by name. One with no weight belongs to the last part that feeds it."""
    parts: dict[str, str] = {}
    makers: dict[str, tuple[int, str]] = {}
    attentions = 0
    for index, node in enumerate(nodes):
        _, fed_by = max((makers[t.name] for t in node.inputs if t.name in makers), default=(0, ""))
        if node.is_attention:
            attentions += 1
            part = f"attention {attentions}"
        elif node.op == BLEND:
            part = BLEND
        elif node.weights and fed_by != HEAD:  # a tied head reads the embedding's matrix
            part = module_part(node.weights[0]) or fed_by
        else:
            part = fed_by
        if part:
            parts[node.name] = part
            makers.update((tensor.name, (index, part)) for tensor in node.outputs)
    return parts


def describe(part: str, first: Node, viewed: ViewedModel) -> Box:
    """`first` is the part's first node."""
    spec = viewed.spec
    heads = f"{spec.query_head_count} and {spec.key_value_head_count} heads"
    details = {
        EMBEDDING: f"{spec.vocabulary_size} tokens × {spec.model_width}",
        PROJECTIONS: f"{heads} of {spec.width_per_head}, rotary",
        GATE: GATING,
        BLEND: BLENDING,
        OUTPUT: f"to {spec.model_width}, plus residual",
        FEED_FORWARD: f"SwiGLU of {spec.feed_forward_width}, plus residual",
        HEAD: f"{spec.vocabulary_size} logits{', tied' if spec.tied_embeddings else ''}",
    }
    box, fields = Box(kind_of(first), part, details.get(part, "")), _FIELDS.get(part, set())
    if first.is_attention:
        later = bool(first.place and first.place.loop)
        box = Box("attention", "Local attention" if later else "Attention", reach(first))
        fields = _ATTENTION_FIELDS | ({"loop_window"} if later and first.window else set())
    return Box("fault", box.title, "see the faults") if fields & viewed.stand_ins else box
