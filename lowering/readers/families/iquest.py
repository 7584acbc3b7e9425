"""Dense IQuest-Coder: Llama with other defaults. Its GGUF files say that they are Llama's."""

from dataclasses import replace

from lowering.readers.families import llama
from lowering.readers.family import Family

HUGGING_FACE = replace(
    llama.HUGGING_FACE,
    model_types=("iquestcoder",),
    classes=("IQuestCoderForCausalLM",),
    defaults={
        "vocab_size": 76800,
        "max_position_embeddings": 16384,
        "hidden_size": 5120,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": 80,
        "intermediate_size": 27648,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "use_sliding_window": False,
    },
    ships_code=True,
)

FAMILY = Family(name="iquestcoder", hugging_face=HUGGING_FACE)
