"""Greedy decoding of a `cuda` export, with each step a replay of one captured CUDA graph.

Usage: python cuda_graph.py DIR PROMPT
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime loads

import numpy as np
import onnxruntime

import lowering
from lowering.text.tokenizer import load_tokenizer

NEW_TOKENS = 20
ONNX_TYPES = {"tensor(float)": (1, 4), "tensor(float16)": (10, 2), "tensor(bfloat16)": (16, 2)}

folder, prompt = Path(sys.argv[1]), sys.argv[2]
settings = {"enable_cuda_graph": "1", "use_tf32": "0", "sdpa_kernel": "19"}  # see docs/cuda.md
provider = ("CUDAExecutionProvider", settings)
options = lowering.session_options("cuda")
session = onnxruntime.InferenceSession(folder / "model.onnx", options, [provider])
tokenizer = load_tokenizer(folder)
ids = tokenizer.encode(prompt)
slots = len(ids) + NEW_TOKENS


def on_gpu(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda")


def inputs(cached, columns):
    """After the prompt the mask is only counted, so it can keep one width."""
    return {
        "input_ids": np.array([ids[cached:]]),
        "position_ids": np.arange(cached, len(ids))[None],
        "attention_mask": np.int64([np.arange(columns) < len(ids)]),
    }


# A graph holds addresses, so everything that a step reads or writes stays in one place.
binding = session.io_binding()
logits = on_gpu(np.zeros((1, 1, session.get_outputs()[0].shape[2]), np.float32))
binding.bind_ortvalue_output("logits", logits)
caches = []  # a binding does not keep its buffers alive
for past in session.get_inputs():
    if past.name.startswith("past_key_values"):
        (_, heads, _, head_width), (element_type, size) = past.shape, ONNX_TYPES[past.type]
        shape = (1, heads, slots, head_width)
        caches.append(on_gpu(np.zeros(shape, f"u{size}")))  # numpy has no bfloat16
        memory = ("cuda", 0, element_type, shape, caches[-1].data_ptr())
        binding.bind_input(past.name, *memory)
        binding.bind_output(past.name.replace("past_key_values", "present"), *memory)

uncaptured = onnxruntime.RunOptions()
uncaptured.add_run_config_entry("gpu_graph_id", "-1")
for name, array in inputs(0, len(ids)).items():
    binding.bind_cpu_input(name, array)
session.run_with_iobinding(binding, uncaptured)
ids.append(int(logits.numpy().argmax()))

step = {name: on_gpu(array) for name, array in inputs(len(ids) - 1, slots).items()}
for name, value in step.items():
    binding.bind_ortvalue_input(name, value)
for _ in range(NEW_TOKENS - 1):
    for name, array in inputs(len(ids) - 1, slots).items():
        step[name].update_inplace(array)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    ids.append(int(logits.numpy().argmax()))

print(tokenizer.decode(ids[-NEW_TOKENS:]))
