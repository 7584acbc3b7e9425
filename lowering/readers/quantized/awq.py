"""AWQ in its `gemm` version.

`qweight` is words of [in, out / 8] and `qzeros` of [groups, out / 8], both packed along their rows.
`scales` is [groups, out].
"""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from lowering.readers.quantized.coded import Coded, CodeRows, Groups, group_count, in_order
from lowering.readers.quantized.gptq import CALIBRATION_KEYS, LOADING_KEYS
from lowering.readers.quantized.module import Module
from lowering.readers.quantized.packing import unpack, word_count
from lowering.readers.quantized.scheme import GroupSize, Scheme

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs lies."""

_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda version: str(version).lower())]


def _other_than_llm_awq(backend: object) -> object:
    if backend == "llm-awq":
        raise ValueError("its way of packing is not supported")
    return backend


class Awq(Scheme, frozen=True):
    harmless = (
        *CALIBRATION_KEYS,
        *LOADING_KEYS,
        *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "meta", "sym", "desc_act"),
    )

    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Literal[True] = True
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"
    backend: Annotated[str, BeforeValidator(_other_than_llm_awq)] = "auto"
    method: Literal["awq"] = "awq"
    pack_dtype: Literal["int32"] = "int32"

    def estimated_bits(self) -> float:
        return 4.75

    def coded(self, module: Module) -> Coded | None:
        if not module.has("qweight"):
            return None
        rows, width = module.shape
        size = width if self.group_size == -1 else self.group_size
        count, words = group_count(width, size), word_count(rows, self.bits)
        codes = module.take("qweight", ["I32"], (width, words))
        zeros = module.take("qzeros", ["I32"], (count, words))
        scales = module.take_scales("scales", (count, rows))

        def read_groups() -> Groups:
            points = _outputs(zeros.whole(), 0, rows)
            return Groups(scales.scales().T, points, in_order(width, size))

        def open_codes() -> CodeRows:
            packed = codes.whole()
            return lambda start, stop: _outputs(packed, start, stop)

        return Coded(module.shape, self.bits, read_groups, open_codes)


def _outputs(words: NDArray[Any], start: int, stop: int) -> NDArray[np.uint8]:
    """Unpack the codes of some outputs, with a row for each."""
    first, end = start // 8, group_count(stop, 8)
    codes = unpack(words[:, first:end], 4, 8 * (end - first))
    word, output = np.divmod(np.arange(start, stop), 8)
    return np.ascontiguousarray(codes.T[8 * (word - first) + np.take(_PLACES, output)])
