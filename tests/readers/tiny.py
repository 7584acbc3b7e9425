"""A tiny Llama in Hugging Face's names, and the way from a source to its Spec and weights."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lowering.errors import LoweringError
from lowering.readers import read
from lowering.readers.validation import validated_spec, validated_weights

CONFIG = {
    "model_type": "llama",
    "vocab_size": 20,
    "max_position_embeddings": 64,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 10,
}
INDEX = "model.safetensors.index.json"

_LAYER_SHAPES = {
    "input_layernorm": (24,),
    "post_attention_layernorm": (24,),
    "self_attn.q_proj": (24, 24),
    "self_attn.k_proj": (12, 24),
    "self_attn.v_proj": (12, 24),
    "self_attn.o_proj": (24, 24),
    "mlp.gate_proj": (10, 24),
    "mlp.up_proj": (10, 24),
    "mlp.down_proj": (24, 10),
}


def tiny_tensors(random):
    shapes = {"model.embed_tokens": (20, 24), "model.norm": (24,), "lm_head": (20, 24)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _LAYER_SHAPES.items()}
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def write_shards(folder, tensors, shards=("one.safetensors", "two.safetensors")):
    homes = {name: shards[index % len(shards)] for index, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


def spec_of(source):
    return validated_spec(read(source).config)


def load(source):
    found = read(source)
    spec = validated_spec(found.config)
    return spec, validated_weights(spec, found.tensors(spec)) if found.tensors else None


def arrays(source):
    return {name: weight.whole() for name, weight in load(source)[1].items()}


def refusal(source):
    with pytest.raises(LoweringError) as refused:
        load(source)
    return str(refused.value)
