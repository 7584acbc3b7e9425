"""GPTQ, as AutoGPTQ, Optimum and GPTQModel write it.

`qweight` is words of [in * bits / 32, out], packed down its columns. `qzeros` is words of
[groups, out * bits / 32], packed along its rows. `scales` is [groups, out], and `g_idx` gives each
input's group.
"""

import re
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from lowering.readers.quantized.coded import Coded, CodeRows, Groups, group_count, in_order
from lowering.readers.quantized.module import Module
from lowering.readers.quantized.packing import unpack, word_count
from lowering.readers.quantized.scheme import GroupSize, Scheme, Settings, check_pattern

CALIBRATION_KEYS = (
    *("act_group_aware", "batch_size", "block_name_to_quantize", "cache_block_outputs"),
    *("damp_auto_increment", "damp_percent", "dataset", "model_seqlen", "mse", "pad_token_id"),
    *("module_name_preceding_first_block", "static_groups", "tokenizer", "true_sequential"),
)
LOADING_KEYS = (
    *("auto_dtype_cast", "disable_exllama", "exllama_config", "max_input_length", "pack_impl"),
    *("model_file_base_name", "model_name_or_path", "use_cuda_fp16", "use_exllama"),
    *("lm_head", "modules_in_block_to_quantize", "modules_to_not_convert"),
)

# What GPTQModel once subtracted from whole words of zero points, in turn, borrowing between them.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}

_Bits = Literal[2, 3, 4, 8]
_Format = Literal["gptq", "gptq_v2"]


def _checked_rule(rule: str) -> str:
    check_pattern(_pattern(rule))
    return rule


def _pattern(rule: str) -> str:
    return rule[2:] if rule.startswith(("+:", "-:")) else rule


_Rule = Annotated[str, AfterValidator(_checked_rule)]
"""A pattern for modules' names. One that starts with `-:` leaves them unquantized."""


class _Override(Settings, frozen=True):
    harmless = CALIBRATION_KEYS

    bits: _Bits | None = None
    group_size: GroupSize | None = None
    sym: StrictBool | None = None
    desc_act: StrictBool | None = None


_OverrideOrFalse = Annotated[_Override, BeforeValidator(lambda given: given or {})]


class Gptq(Scheme, frozen=True):
    harmless = (*CALIBRATION_KEYS, *LOADING_KEYS, "backend")

    bits: _Bits
    group_size: GroupSize = 128
    sym: StrictBool | None = None
    desc_act: StrictBool | None = None
    static_groups: StrictBool = False
    checkpoint_format: _Format | None = None
    format: _Format = "gptq"
    """`checkpoint_format` goes before it, as in transformers."""
    method: Literal["gptq"] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[_Rule, _OverrideOrFalse] = Field(default={})
    meta: dict[str, Any] = Field(default={})

    def estimated_bits(self) -> float:
        is_permuted = self.desc_act and self.group_size != -1 and not self.static_groups
        return 32 if is_permuted else max(self.bits, 4) + 0.5

    def coded(self, module: Module) -> Coded | None:
        return self._overridden(module)._coded(module) if module.has("qweight") else None

    def _overridden(self, module: Module) -> "Gptq":
        """Apply the first of the `dynamic` rules that matches."""
        for rule, override in self.dynamic.items():
            if any(re.match(_pattern(rule), name) for name in module.spellings):
                if rule.startswith("-:"):
                    module.refuse("qweight", f"is quantized, but dynamic ({rule!r}) leaves it out")
                return self.model_copy(update=override.model_dump(exclude_none=True))
        return self

    def _coded(self, module: Module) -> Coded:
        (rows, width), bits = module.shape, self.bits
        size = width if self.group_size == -1 else self.group_size
        count = group_count(width, size)
        codes = module.take("qweight", ["I32"], (word_count(width, bits), rows))
        zeros = module.take("qzeros", ["I32"], (count, word_count(rows, bits)))
        scales = module.take_scales("scales", (count, rows))
        has_order = module.has("g_idx") or (self.desc_act and count > 1)
        order = module.take("g_idx", ["I32", "I64"], (width,)) if has_order else None

        def read_groups() -> Groups:
            # Some kernels believe the config and others the tensors, so the two must agree.
            points = self._zero_points(zeros.whole(), rows)
            if self.sym and (points != 1 << bits - 1).any():
                zeros.refuse(f"has zero points other than {1 << bits - 1}, but sym is true")
            of_column = order.group_numbers(count) if order else in_order(width, size)
            if order and self.desc_act is False and (of_column != in_order(width, size)).any():
                order.refuse("is out of order, but desc_act is false")
            return Groups(scales.scales().T, points.T, of_column)

        def open_codes() -> CodeRows:
            words = codes.whole()
            return lambda start, stop: unpack(words[:, start:stop].T, bits, width)

        return Coded(module.shape, bits, read_groups, open_codes)

    def _zero_points(self, words: NDArray[Any], count: int) -> NDArray[np.uint8]:
        """The first format stores each less one, and so a zero point of 0 wraps around."""
        if (self.checkpoint_format or self.format) == "gptq_v2":
            return unpack(words, self.bits, count)
        if self._has_word_offsets():
            offsets = np.resize(np.array(_WORD_OFFSETS[self.bits], np.uint32), words.shape[1])
            return unpack(words.view(np.uint32) + offsets, self.bits, count)
        return unpack(words, self.bits, count) + np.uint8(1) & np.uint8((1 << self.bits) - 1)

    def _has_word_offsets(self) -> bool:
        """Whether an early GPTQModel wrote it. Tools that only loaded it are listed too."""
        versions = re.findall(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(self.meta.get("quantizer")))
        mended = (7, 0) if self.bits == 3 else (7, 8)
        return any((int(major), int(minor)) < mended for major, minor in versions)
