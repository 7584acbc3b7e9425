"""GGUF files of a checkpoint, so that llama.cpp and we can be measured on the same weights."""

import ctypes
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.readers.families import llama
from lowering.readers.gguf.config import KEYS
from lowering.readers.gguf.pre_tokenizers import RULES
from lowering.readers.gguf.tensors import is_rotated
from lowering.readers.loading import open_source, source_weights
from lowering.weights.lazy import BFLOAT16

# Every rule cuts this differently.
_PROBE = "It'S 12345 camelCase!/\n\n  (x)  7"


def write_gguf(checkpoint_folder: Path, out: Path) -> None:
    """A BF16 file of a plain Llama with a byte-level tokenizer, as llama.cpp's converter writes."""
    source, spec = open_source(checkpoint_folder)
    if spec.architecture != "llama" or spec.rope_scaling:
        raise LoweringError(f"{checkpoint_folder}: is not a Llama with plain rope")
    writer = gguf.GGUFWriter(out, "llama")
    _add_config(writer, replace(spec, head_width=spec.width_per_head))
    _add_tokenizer(writer, checkpoint_folder, spec.vocabulary_size)
    for name, weight in source_weights(source, spec).items():
        name, values = llama.GGUF.tensors.stored_name(name), weight.whole()
        if is_rotated(name):
            halves = values.reshape(len(values) // spec.width_per_head, 2, -1, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(name, values.astype(np.float32))
        else:
            packed = values.astype(BFLOAT16).view(np.uint8)
            writer.add_tensor(name, packed, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, out: Path, kind: str) -> None:
    """llama.cpp's own quantizer. `kind` is one of its mixes, such as Q8_0 or Q4_K_M."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.pointer(settings)):
        raise LoweringError(f"{source}: llama.cpp could not quantize it to {kind}")


def _add_config(writer: gguf.GGUFWriter, spec: BaseSpec) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    for field, key in KEYS.items():
        value = getattr(spec, field)
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"llama.{key}", value)
    writer.add_value_length(spec.width_per_head)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocabulary_size: int) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE) if tokenizer.pre_tokenizer else []
    rules = [
        name for name in RULES if RULES[name].pre_tokenizer().pre_tokenize_str(_PROBE) == words
    ]
    if not rules:
        raise LoweringError(f"{folder}: tokenizer.json is not a byte-level one that GGUF names")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rules[0])

    texts = [tokenizer.id_to_token(token) for token in range(vocabulary_size)]
    types = [gguf.TokenType.NORMAL if text else gguf.TokenType.UNUSED for text in texts]
    for token, added in tokenizer.get_added_tokens_decoder().items():
        types[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_token_list([text or f"[PAD{token}]" for token, text in enumerate(texts)])
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
