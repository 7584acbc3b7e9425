"""Greedy decoding with onnxruntime-genai, on a `cpu` or `ort` export. It needs nothing of ours.

Usage: python with_genai.py DIR PROMPT
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime loads

import onnxruntime_genai as genai
from tokenizers import Tokenizer

NEW_TOKENS = 20

folder, prompt = sys.argv[1:]
model = genai.Model(folder)

# genai's own tokenizer only approximates tokenizer.json: see docs/integrating.md.
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
ids = tokenizer.encode(prompt).ids
if ids[:2] == 2 * tokenizer.encode("").ids[:1]:  # the prompt brought its own BOS
    del ids[0]

parameters = genai.GeneratorParams(model)
parameters.set_search_options(do_sample=False, max_length=len(ids) + NEW_TOKENS)
generator = genai.Generator(model, parameters)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()

print(tokenizer.decode(generator.get_sequence(0)[len(ids) :].tolist()))
