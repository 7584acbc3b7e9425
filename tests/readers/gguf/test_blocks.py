import itertools
import warnings

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from readers.gguf.writing import contents, converted, random_blocks, write_file
from readers.running import IDS, PARITY, exported, logits_of, random_model
from readers.tiny import CONFIG, load, refusal

import lowering
from lowering.readers.gguf.blocks import unpack
from lowering.targets import TARGETS
from lowering.weights.lazy import BFLOAT16, FLOAT16

KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
WIDE = CONFIG | {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512}
WIDE |= {"num_hidden_layers": 1}


@pytest.mark.parametrize("name", KINDS)
def test_any_block_unpacks_to_the_values_that_the_gguf_package_gives(name):
    kind = GGMLQuantizationType[name]
    rows = np.random.default_rng(0).integers(256, size=(99, 3 * gguf.GGML_QUANT_SIZES[kind][1]))
    with np.errstate(all="ignore"):
        unpacked = unpack(rows.astype(np.uint8), kind)
        expected = gguf.dequantize(rows.astype(np.uint8), kind)
        np.testing.assert_array_equal(unpacked.dequantized(), expected)
    assert unpacked.codes.max() == 2**unpacked.layout.bits - 1


def quantized_model(folder, kinds):
    """A file whose matrices take the types in turn, and transformers' model of their values."""
    model, random, kinds = (
        random_model(folder, WIDE),
        np.random.default_rng(0),
        itertools.cycle(kinds),
    )
    tensors, matrix_kinds = model.state_dict(), []
    for name, values in tensors.items():
        if values.ndim == 2:
            matrix_kinds.append(kind := next(kinds))
            tensors[name] = random_blocks(random, kind, values.shape)
            values[:] = torch.tensor(gguf.dequantize(tensors[name], GGMLQuantizationType[kind]))
    metadata, stored = converted(WIDE, tensors)
    matrices = [name for name, values in stored.items() if values.ndim == 2]
    stored |= {
        name: (kind, stored[name]) for name, kind in zip(matrices, matrix_kinds, strict=True)
    }
    return write_file(folder / "model.gguf", metadata, stored), model


@pytest.fixture(scope="module", params=[*([kind] for kind in KINDS), KINDS], ids="+".join)
def quantized(request, tmp_path_factory):
    return quantized_model(tmp_path_factory.mktemp("quantized"), request.param)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("target", TARGETS)
def test_a_quantized_file_runs_as_its_values_do(quantized, target, tmp_path):
    path, model = quantized
    logits = exported(path, tmp_path, target).logits([IDS])[0]
    # Products on quantized weights may round their other factor to 8 bits.
    assert relative_error(logits, logits_of(model)) < 0.03
    if target == "cpu":
        size = sum(file.stat().st_size for file in (tmp_path / "export").glob("model.onnx*"))
        assert size < 1.15 * path.stat().st_size


def test_any_range_of_reordered_quantized_rows_is_exact(quantized):
    path, model = quantized
    key = load(path)[1]["blocks.0.attention.key.weight"]
    expected = model.model.layers[0].self_attn.k_proj.weight.numpy()
    for start, stop in itertools.combinations([0, 1, 31, 33, 64, 100, 128], 2):
        codes = key.quantization.rows(start, stop)
        np.testing.assert_array_equal(codes.dequantized(), expected[start:stop])


def test_rarer_types_are_dequantized_with_one_warning_of_their_size(tmp_path):
    path, model = quantized_model(tmp_path, ["Q2_K", "Q3_K", "IQ4_NL"])
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        session = exported(path, tmp_path)
    [message] = [str(one.message) for one in caught if "dequantized" in str(one.message)]
    assert "IQ4_NL and Q2_K and Q3_K" in message
    assert "to 10.7 MB" in message  # 2,686,976 weights of 4 bytes
    np.testing.assert_allclose(session.logits([IDS])[0], logits_of(model), atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_gate_may_be_quantized(tmp_path, target):
    """llama.cpp's quantizer takes it for one more matrix."""
    metadata, plain = contents(PARITY / "loop-small.gguf")
    metadata |= {"llama.attention.head_count": 2, "llama.attention.head_count_kv": 1}
    metadata |= dict.fromkeys((key for key in metadata if metadata[key] == 16), 32)
    packed = {}
    for gate in (f"blk.{block}.loop_gate" for block in range(3)):
        blocks = gguf.quantize(plain[f"{gate}.weight"].reshape(2, 32), GGMLQuantizationType.Q8_0)
        packed[f"{gate}.weight"] = "Q8_0", blocks
        plain[f"{gate}.weight"] = gguf.dequantize(blocks, GGMLQuantizationType.Q8_0)
        plain[f"{gate}.bias"] = plain[f"{gate}.bias"][:2]
    logits = [
        exported(
            write_file(tmp_path / "a.gguf", metadata, tensors), tmp_path / name, target
        ).logits([IDS])
        for name, tensors in [("plain", plain), ("packed", plain | packed)]
    ]
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_16_bit_types_are_read_as_they_are_stored(gguf_file, tensors):
    values = tensors["lm_head.weight"]
    stored = {
        "token_embd.weight": values.astype(FLOAT16),
        "output.weight": ("BF16", gguf.quantize(values, GGMLQuantizationType.BF16)),
    }
    weights = load(gguf_file({}, stored))[1]
    for name, dtype in [("token_embedding", FLOAT16), ("language_model_head", BFLOAT16)]:
        rows = weights[f"{name}.weight"].rows(3, 8)
        np.testing.assert_array_equal(rows, values[3:8].astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("tensor", "fault"),
    [
        (np.zeros((20, 24), np.int32), "[20, 24] is not supported as I32"),
        (np.zeros((20, 24), np.float64), "[20, 24] is not supported as F64"),
        (("Q8_0", np.zeros(34, np.uint8)), "[32] is not supported as Q8_0"),
    ],
)
def test_other_types_are_refused_by_name(gguf_file, tensor, fault):
    path = gguf_file({}, {"output.weight": tensor})
    assert refusal(path) == f"{path}: tensor output.weight of shape {fault}"


def test_a_scale_that_is_not_finite_is_refused_by_tensor_name(tmp_path):
    path, _ = quantized_model(tmp_path, ["Q4_K"])
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.0.ffn_up.weight"][7, 2:4].view(np.float16)[:] = np.inf
    with pytest.raises(lowering.LoweringError, match=r"blk\.0\.ffn_up\.weight holds NaN or inf"):
        exported(path, tmp_path)
    assert not (tmp_path / "export").exists()
