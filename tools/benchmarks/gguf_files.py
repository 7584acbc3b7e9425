"""GGUF files of a checkpoint, so that llama.cpp and we can be measured on the same weights."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from lowering.errors import LoweringError, refuse
from lowering.model.spec import BaseSpec
from lowering.readers.families.gemma3 import Gemma3Spec
from lowering.readers.family import Gguf, gguf_families
from lowering.readers.gguf.config import KEYS
from lowering.readers.gguf.pre_tokenizers import RULES
from lowering.readers.gguf.tensors import is_rotated
from lowering.readers.loading import open_source, source_weights
from lowering.rope import LinearScaling
from lowering.weights.lazy import BFLOAT16

_FAMILIES = ("llama", "gemma3", "nanbeige")
# Every rule cuts this differently.
_PROBE = "It'S 12345 camelCase!/\n\n  (x)  7"


def write_gguf(checkpoint_folder: Path, out: Path) -> None:
    """Write a BF16 file of a Llama, Gemma 3 or Nanbeige, as llama.cpp's converter does.

    The checkpoint needs a byte-level tokenizer.json, which may have fewer tokens than the model.
    """
    source, spec = open_source(checkpoint_folder)
    refuse(str(checkpoint_folder), _faults(spec))
    family = gguf_families()[spec.architecture]
    writer = gguf.GGUFWriter(out, family.architecture)
    _add_config(writer, family, replace(spec, head_width=spec.width_per_head))
    _add_tokenizer(writer, checkpoint_folder, spec.vocabulary_size)
    for name, weight in source_weights(source, spec).items():
        name, values = family.tensors.stored_name(name), weight.whole()
        if family.paired_rows and is_rotated(name):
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


def _faults(spec: BaseSpec) -> Iterator[str]:
    """Say why llama.cpp would compute another model from the file."""
    if spec.architecture not in _FAMILIES:
        yield f"is none of {', '.join(_FAMILIES)}"
    if not isinstance(spec.rope_scaling, LinearScaling | None):
        yield "has a rope scaling that is not linear"
    if isinstance(spec, Gemma3Spec):
        is_27b = spec.block_count == 62  # which is how llama.cpp tells it
        divisor = spec.model_width // spec.query_head_count if is_27b else spec.width_per_head
        if spec.score_divisor_squared != divisor:
            yield f"query_pre_attn_scalar is not {divisor}, which llama.cpp would take"
        if spec.window_rope_scaling:
            yield "scales the rope of its windowed blocks"


def _add_config(writer: gguf.GGUFWriter, family: Gguf, spec: BaseSpec) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for field, key in {**KEYS, **family.keys}.items():
        if (value := getattr(spec, field)) is not None:
            adders[type(value)](f"{family.architecture}.{key}", value)
    writer.add_value_length(spec.width_per_head)
    if isinstance(spec.rope_scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(spec.rope_scaling.factor)
    if spec.sliding_window:
        writer.add_sliding_window(spec.sliding_window)
        writer.add_sliding_window_pattern(list(map(spec.slides, range(spec.block_count))))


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
