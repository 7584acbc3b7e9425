"""Greedy decoding with onnxruntime-genai, on a `cpu` or `ort` export. It needs nothing of ours.

Usage: python with_genai.py DIR PROMPT
"""

import sys

import onnxruntime_genai as genai

NEW_TOKENS = 20

model = genai.Model(sys.argv[1])
tokenizer = genai.Tokenizer(model)
ids = tokenizer.encode(sys.argv[2])

parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=len(ids) + NEW_TOKENS)
generator = genai.Generator(model, parameters)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()

print(tokenizer.decode(generator.get_sequence(0)[len(ids) :]))
