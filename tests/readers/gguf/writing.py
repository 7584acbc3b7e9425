"""GGUF files as llama.cpp's converter lays them out, written with the gguf package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


def converted(config, tensors):
    """A Hugging Face config and tensors -> GGUF's metadata and tensors."""
    config = {"rms_norm_eps": 1e-6, **config}
    architecture = config["model_type"].replace("mistral", "llama")
    metadata = {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": config[at] for key, at in _KEYS.items() if at in config}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    pairs = [channel + half for channel in range(width // 2) for half in (0, width // 2)]
    stored = {}
    for name, values in tensors.items():
        values = np.asarray(values)
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values[[head + c for head in range(0, len(values), width) for c in pairs]]
        stored[names.get_name(name, (".weight", ".bias"))] = values
    if config.get("tie_word_embeddings"):
        del stored["output.weight"]
    return metadata, stored


def contents(path):
    """A file's metadata and tensors."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if "GGUF" not in key}
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}


def write_file(path, metadata, tensors, **options):
    """A key that is `...` is left out. A tensor is an array, or a type and its bytes."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture" and value is not ...:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, values = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, values, raw_dtype=kind and GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_parts(folder, metadata, tensors, count):
    write_file(
        folder / "split.gguf", metadata, tensors, split_max_tensors=-(-len(tensors) // count)
    )
    return sorted(folder.glob("split-*.gguf"))


def random_blocks(random, kind, shape):
    """Any bytes are a block. Those are kept whose weights are of an ordinary size."""
    kind = GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(4096, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    ordinary = blocks[(largest > 0.02) & (largest < 0.3)]
    return random.choice(ordinary, (shape[0], shape[1] // size)).reshape(shape[0], -1)
