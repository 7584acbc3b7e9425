"""Tiny quantized checkpoints, packed with Python's integers, and the weights that they mean."""

import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.tensor_map import stored_parameters
from lowering.readers.validation import validated_spec

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "max_position_embeddings": 64,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 256,
    "pad_token_id": 0,
}
DOWN, OUR_DOWN = "model.layers.0.mlp.down_proj", "blocks.0.feed_forward.down.weight"
BFLOAT16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@dataclass
class Matrix:
    """Unsigned codes of [out, in], with scales and zero points of [bands of rows, groups]."""

    bits: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray
    height: int

    def values(self):
        place = np.arange(len(self.codes))[:, None] // self.height, self.groups
        levels = self.codes.astype(np.float64) - self.zeros[place]
        return (self.scales.astype(np.float64)[place] * levels).astype(np.float32)


def drawn(
    random, shape, bits=4, size=64, height=1, symmetric=False, permuted=False, scales=np.float16
):
    grid = -(-shape[0] // height), -(-shape[1] // size)
    groups = np.arange(shape[1]) // size
    return Matrix(
        bits,
        random.integers(1 << bits, size=shape),
        (random.uniform(2, 4, grid) / (1 << bits) / shape[1] ** 0.5).astype(scales),
        np.full(grid, 1 << bits - 1) if symmetric else random.integers(1 << bits, size=grid),
        random.permutation(groups) if permuted else groups,
        height,
    )


def drawn_floats(random, shape, height, size, scales=np.float32):
    matrix = drawn(random, shape, 8, size, height, scales=scales)
    matrix.codes = random.normal(0, 80, shape).clip(-448, 448).astype(FP8)
    matrix.zeros[:] = 0
    return matrix


def words(codes, bits):
    """Pack each row into one long integer, and cut that into words."""
    length = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(code << bits * at for at, code in enumerate(row)) for row in codes.tolist())
    return np.array([np.frombuffer(row.to_bytes(length, "little"), np.int32) for row in rows])


def as_gptq(matrix, less=1):
    return {
        "qweight": words(matrix.codes, matrix.bits).T,
        "qzeros": words((matrix.zeros.T - less) % (1 << matrix.bits), matrix.bits),
        "scales": matrix.scales.T,
        "g_idx": matrix.groups.astype(np.int32),
    }


def as_awq(matrix):
    def packed(codes):
        evens_first = codes.T.reshape(-1, 4, 2).swapaxes(1, 2)
        return words(evens_first.reshape(codes.T.shape), 4)

    return {
        "qweight": packed(matrix.codes),
        "qzeros": packed(matrix.zeros),
        "scales": matrix.scales.T,
    }


def as_compressed(matrix, packed=True):
    middle, parts = 1 << matrix.bits - 1, {"weight_scale": matrix.scales}
    if packed:
        parts["weight_packed"] = words(matrix.codes, matrix.bits)
        parts["weight_shape"] = np.array(matrix.codes.shape)
    else:
        parts["weight"] = (matrix.codes - middle).astype(np.int8)
    if (matrix.zeros != middle).any():
        parts["weight_zero_point"] = (matrix.zeros - middle).astype(np.int8)
        if packed and matrix.height == 1:
            parts["weight_zero_point"] = words(matrix.zeros.T, matrix.bits).T
    if (np.diff(matrix.groups) < 0).any():
        parts["weight_g_idx"] = matrix.groups.astype(np.int32)
    return parts


def as_floats(matrix, scale="weight_scale"):
    scales = matrix.scales.reshape(()) if matrix.scales.size == 1 else matrix.scales
    return {"weight": matrix.codes, scale: scales}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, **settings}


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


class Checkpoint:
    """A model whose `tensors` are quantized one module at a time. `plain` has their values."""

    def __init__(self, folder, config=CONFIG):
        self.folder, self.config, random = folder, config, np.random.default_rng(0)
        spec = validated_spec(HUGGING_FACE.read_config("config", config))
        parameters = spec.decoder().parameters.values()
        stored = stored_parameters(parameters, lambda name: HUGGING_FACE.stored_name(spec, name))
        self.tensors = {
            name: random.normal(0, 0.3, one.shape).astype(np.float32)
            for name, one in stored.items()
        }
        self.plain = dict(self.tensors)
        self.projections = {
            name.removesuffix(".weight"): one.shape
            for name, one in stored.items()
            if name.endswith("_proj.weight")
        }

    def put(self, module, matrix, parts):
        del self.tensors[f"{module}.weight"]
        self.tensors |= {f"{module}.{part}": values for part, values in parts.items()}
        self.plain[f"{module}.weight"] = matrix.values()

    def write(self, scheme):
        return write(self.folder, self.config | {"quantization_config": scheme}, self.tensors)


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: _tensor(one) for name, one in tensors.items()}, folder / "model.safetensors")
    return folder


def _tensor(values):
    content = torch.tensor(np.frombuffer(values.tobytes(), np.uint8))
    return content.view(getattr(torch, values.dtype.name)).reshape(values.shape)
