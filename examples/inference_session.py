"""Greedy decoding with a plain onnxruntime.InferenceSession, on a `cpu` or `ort` export.

Usage: python inference_session.py DIR PROMPT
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

folder, prompt = Path(sys.argv[1]), sys.argv[2]
session = onnxruntime.InferenceSession(folder / "model.onnx", lowering.session_options())
tokenizer = load_tokenizer(folder)
ids = tokenizer.encode(prompt)

# Each cache is one buffer, bound as both past and present, so it is updated in place.
binding = session.io_binding()
binding.bind_output("logits")
caches = []  # a binding does not keep its buffers alive
for past in session.get_inputs():
    if past.name.startswith("past_key_values"):
        _, heads, _, head_width = past.shape
        dtype = np.float16 if past.type == "tensor(float16)" else np.float32
        shape = (1, heads, len(ids) + NEW_TOKENS, head_width)
        cache = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype))
        caches.append(cache)
        binding.bind_ortvalue_input(past.name, cache)
        binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), cache)

cached = 0
for _ in range(NEW_TOKENS):
    binding.bind_cpu_input("input_ids", np.array([ids[cached:]]))
    binding.bind_cpu_input("position_ids", np.arange(cached, len(ids))[None])
    binding.bind_cpu_input("attention_mask", np.ones((1, len(ids)), np.int64))
    session.run_with_iobinding(binding)
    cached = len(ids)
    ids.append(int(binding.get_outputs()[0].numpy().argmax()))

print(tokenizer.decode(ids[-NEW_TOKENS:]))
