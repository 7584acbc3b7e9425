"""Dense Qwen3: Llama with a norm on each query and key head, and Qwen2's windows."""

from lowering.readers.families import llama, qwen2
from lowering.readers.family import Family, Gguf, HuggingFace

HEAD_NORMS = {
    "blocks.N.attention.query_norm": "model.layers.N.self_attn.q_norm",
    "blocks.N.attention.key_norm": "model.layers.N.self_attn.k_norm",
}
GGUF_HEAD_NORMS = {
    "blocks.N.attention.query_norm": "blk.N.attn_q_norm",
    "blocks.N.attention.key_norm": "blk.N.attn_k_norm",
}

GGUF = Gguf(
    architecture="qwen3", always=("query_key_norm",), tensors=llama.GGUF.tensors | GGUF_HEAD_NORMS
)

FAMILY = Family(
    name="qwen3",
    hugging_face=HuggingFace(
        model_types=("qwen3",),
        classes=("Qwen3ForCausalLM",),
        defaults={**qwen2.FAMILY.hugging_face.defaults, "head_dim": 128},
        keys=llama.ATTENTION_BIAS,
        always=("query_key_norm",),
        windows="on_request",
        tensors=llama.HUGGING_FACE.tensors | HEAD_NORMS,
    ),
    gguf=GGUF,
)
