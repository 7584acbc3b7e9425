"""Mistral: Llama with a sliding window. Its GGUF files say that they are Llama's."""

from lowering.readers.families import llama
from lowering.readers.family import Family, HuggingFace

FAMILY = Family(
    name="mistral",
    hugging_face=HuggingFace(
        model_types=("mistral", "ministral"),
        classes=("MistralForCausalLM", "MinistralForCausalLM"),
        defaults={
            **llama.HUGGING_FACE.defaults,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "intermediate_size": 14336,
            "sliding_window": 4096,
        },
        windows="by_default",
        tensors=llama.HUGGING_FACE.tensors,
    ),
)
