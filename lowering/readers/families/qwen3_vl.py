"""The text part of Qwen3-VL. A text token has one position on all three axes, so it is Qwen3."""

from dataclasses import replace

from lowering.readers.families import qwen3
from lowering.readers.family import Family

FAMILY = Family(
    name="qwen3_vl",
    hugging_face=replace(
        qwen3.FAMILY.hugging_face,
        model_types=("qwen3_vl_text",),
        classes=("Qwen3VLTextModel",),
        defaults={
            **qwen3.FAMILY.hugging_face.defaults,
            "max_position_embeddings": 128000,
            "rope_theta": 5e5,
            "sliding_window": None,
        },
        windows="never",
        rope_keys={"mrope_section": None, "mrope_interleaved": None},
        ignored=(),
    ),
    gguf=replace(
        qwen3.GGUF,
        architecture="qwen3vl",
        ignored=("rope.dimension_sections", "rope.mrope_section", "n_deepstack_layers"),
        multimodal=True,
    ),
)
