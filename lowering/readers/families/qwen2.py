"""Qwen 1.5 to 2.5: Llama with biases on the query, key and value, and optional windows."""

from lowering.readers.families import llama
from lowering.readers.family import Family, Gguf, HuggingFace

FAMILY = Family(
    name="qwen2",
    hugging_face=HuggingFace(
        model_types=("qwen2",),
        classes=("Qwen2ForCausalLM",),
        defaults={
            **llama.HUGGING_FACE.defaults,
            "vocab_size": 151936,
            "max_position_embeddings": 32768,
            "num_key_value_heads": 32,
            "intermediate_size": 22016,
            "sliding_window": 4096,
            "max_window_layers": 28,
        },
        always=("query_key_value_bias",),
        windows="on_request",
        tensors=llama.HUGGING_FACE.tensors,
    ),
    gguf=Gguf(architecture="qwen2", always=("query_key_value_bias",), tensors=llama.GGUF.tensors),
)
