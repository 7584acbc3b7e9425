"""The files that the benchmarks give to llama.cpp hold their checkpoints' models."""

import shutil

import numpy as np
import pytest
from readers.families.zoo import tiny
from readers.gguf.test_families import checkpoint
from readers.tiny import load
from tokenizers import Tokenizer, models

from lowering import LoweringError
from lowering.readers.gguf.pre_tokenizers import RULES
from lowering.tools.benchmarks.gguf_files import write_gguf
from lowering.weights.lazy import BFLOAT16


@pytest.mark.parametrize("family", ["gemma3_text", "nanbeige"])
def test_a_written_file_is_read_as_its_checkpoint_in_bfloat16(tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "checkpoint")
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.pre_tokenizer = RULES["smollm"].pre_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_gguf(folder, tmp_path / "model.gguf")

    (spec, weights), (expected_spec, expected) = load(tmp_path / "model.gguf"), load(folder)
    assert spec.decoder() == expected_spec.decoder()
    for name, weight in expected.items():
        values = weight.whole() if len(weight.shape) == 1 else weight.whole().astype(BFLOAT16)
        np.testing.assert_array_equal(weights[name].whole(), values, name)


def test_a_gemma_that_llama_cpp_would_scale_otherwise_is_refused(tmp_path):
    with pytest.raises(LoweringError, match="query_pre_attn_scalar is not 32"):
        write_gguf(tiny("gemma3_text").folder, tmp_path / "model.gguf")
