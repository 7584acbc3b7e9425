"""A decoder whose widths can be quantized, with weights that a test may edit."""

import dataclasses
import json

import numpy as np
from safetensors.numpy import save_file

from lowering.model.builder import build_graph
from lowering.model.random_weights import random_weights
from lowering.model.spec import Spec
from lowering.weights.lazy import FLOAT32, Weight


def small_spec(**changes):
    sizes = {
        "vocabulary_size": 200,
        "maximum_context": 64,
        "model_width": 96,
        "query_head_count": 4,
        "key_value_head_count": 2,
        "block_count": 1,
        "feed_forward_width": 256,
    }
    return Spec(**sizes | changes)


def arrays_of(spec):
    return {
        name: weight.whole() for name, weight in random_weights(spec.decoder(), 0, FLOAT32).items()
    }


def as_weight(values):
    return Weight(values.shape, values.dtype, lambda start, stop: values[start:stop])


def model_of(spec, arrays):
    weights = {n: as_weight(v) if isinstance(v, np.ndarray) else v for n, v in arrays.items()}
    return build_graph(spec.decoder(), weights)


def write_checkpoint(folder, spec, arrays):
    folder.mkdir()
    (folder / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
    save_file(arrays, folder / "model.safetensors")
    return folder
