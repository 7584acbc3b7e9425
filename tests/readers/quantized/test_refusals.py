import contextlib
import math

import numpy as np
import pytest
from readers.quantized.writing import (
    CONFIG,
    DOWN,
    OUR_DOWN,
    Checkpoint,
    as_awq,
    as_compressed,
    as_floats,
    as_gptq,
    compressed,
    drawn,
    drawn_floats,
    gptq,
    write,
)
from readers.tiny import load, refusal, spec_of

from lowering.errors import LoweringError

pytestmark = pytest.mark.filterwarnings("ignore:.*are dequantized")
AWQ, FP8 = {"quant_method": "awq", "group_size": 64}, {"quant_method": "fp8"}
PACKED = compressed(num_bits=4, group_size=64)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "('bitsandbytes'): this scheme is not supported"),
        ({"load_in_8bit": True}, "('bitsandbytes')"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "('modelopt NVFP4')"),
        ({"quant_method": "mxfp4"}, "('mxfp4')"),
        ({"bits": 4}, "quantization_config ({'bits': 4})"),
        ("gptq", "is not an object"),
        ({"quant_method": "gptq"}, "quantization_config.bits is missing"),
        (gptq(bits=5), "bits (5): is not supported, only 2, 3, 4 or 8"),
        (gptq(group_size=0), "group_size (0)"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format ('marlin')"),
        (gptq(is_marlin_format=True), "is_marlin_format (True): is not supported with gptq"),
        (gptq(pack_dtype="int16"), "pack_dtype ('int16')"),
        (gptq(rotation="hadamard"), "rotation ('hadamard')"),
        (gptq(dynamic={".*": {"adapter": {"rank": 8}}}), "adapter ({'rank': 8})"),
        (gptq(dynamic={"+:(": {}}), "not a regular expression"),
        (AWQ | {"version": "gemv"}, "version ('gemv')"),
        (AWQ | {"backend": "llm-awq"}, "backend ('llm-awq')"),
        (AWQ | {"zero_point": False}, "zero_point (False)"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size.1 (0)"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype ('fp4')"),
        (compressed("nvfp4-pack-quantized"), "format ('nvfp4-pack-quantized')"),
        (compressed("dense", num_bits=8), "format ('dense')"),
        (compressed(type="float", num_bits=4), "floats of 4 bits"),
        (compressed(type="float", symmetric=False), "floats with zero points"),
        (compressed(strategy="tensor_group"), "strategy ('tensor_group')"),
        (compressed(strategy="group"), "needs a group_size"),
        (compressed(strategy="block"), "needs a block_structure"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "('sparse-24-bitmask')"),
        (PACKED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (PACKED | {"quantization_status": "calibration"}, "('calibration')"),
    ],
)
def test_other_schemes_are_refused_by_name_from_the_config_alone(config_file, scheme, reason):
    assert reason in refusal(config_file(quantization_config=scheme))


def test_the_scheme_of_an_unknown_family_is_named_too(config_file):
    path = config_file(model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"})
    assert "('mxfp4')" in refusal(path)


@pytest.mark.parametrize(
    "scheme",
    [
        gptq(damp_percent=0.01, model_file_base_name="model", is_marlin_format=False, dynamic=None),
        AWQ | {"modules_to_not_convert": ["visual"], "do_fuse": False, "backend": "autoawq"},
        PACKED | {"sparsity_config": {}, "transform_config": {}, "ignore": ["lm_head"]},
        PACKED | {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}},
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}},
    ],
)
def test_settings_that_leave_the_weights_alone_are_accepted(config_file, scheme):
    assert spec_of(config_file(quantization_config=scheme)) == spec_of(config_file())


def test_no_value_of_any_key_escapes_as_another_error(config_file):
    keys = ["quant_method", "bits", "group_size", "dynamic", "meta", "version", "backend"]
    keys += ["config_groups", "format", "weight_block_size", "sparsity_config"]
    for value in (True, -1, math.inf, 10**400, "x", [[]], {"a": [1]}):
        for scheme in (gptq(), AWQ, FP8, PACKED):
            for key in keys:
                with contextlib.suppress(LoweringError):
                    spec_of(config_file(quantization_config=scheme | {key: value}))


def first(value):
    def change(tensor):
        tensor = tensor.copy()
        tensor.flat[0] = value
        return tensor

    return change


def test_a_fault_in_a_tensor_names_it(tmp_path, random):
    integers = drawn(random, (64, 256), symmetric=True)
    schemes = {
        "gptq": (gptq(sym=True, desc_act=False), as_gptq(integers)),
        "desc_act": (gptq(desc_act=True), as_gptq(integers)),
        "left out": (gptq(dynamic={"-:.*down": {}}), as_gptq(integers)),
        "awq": (AWQ, as_awq(integers)),
        "packed": (PACKED, as_compressed(integers)),
        "zeros": (compressed(num_bits=4, group_size=64, symmetric=False), as_compressed(integers)),
        "actorder": (compressed(group_size=64, actorder="group"), as_compressed(integers, False)),
        "no groups": (PACKED | {"config_groups": {}}, as_compressed(integers)),
        "bytes": (PACKED, as_compressed(integers, packed=False)),
        "fp8": (FP8, as_floats(drawn_floats(random, (64, 256), 128, 128))),
    }
    for kind, part, change, reason in [
        ("gptq", "scales", None, "is missing"),
        ("gptq", "scales", first(np.nan), "holds NaN or infinity"),
        ("gptq", "scales", np.transpose, "has shape [64, 4], expected [4, 64]"),
        ("gptq", "qweight", lambda codes: codes[:16], "has shape [16, 64], expected [32, 64]"),
        ("gptq", "qzeros", np.float32, "has type F32, not I32"),
        ("gptq", "qzeros", first(0), "has zero points other than 8, but sym is true"),
        ("gptq", "g_idx", first(4), "names group 4, and the groups are 0 to 3"),
        ("gptq", "g_idx", first(-1), "names group -1"),
        ("gptq", "g_idx", first(1), "is out of order, but desc_act is false"),
        ("gptq", "bias", lambda _: np.ones(64, np.float16), "is not zero"),
        ("gptq", "weight", lambda _: integers.values(), "is stored beside its own codes"),
        ("gptq", "other", lambda _: np.ones(1, np.int32), "has type I32, and is not part of"),
        ("desc_act", "g_idx", None, "is missing"),
        ("left out", "qweight", np.copy, "is quantized, but dynamic ('-:.*down') leaves it out"),
        ("awq", "qzeros", None, "is missing"),
        ("packed", "weight_shape", first(63), "holds [63, 256], expected [64, 256]"),
        ("packed", "weight_zero_point", lambda _: np.ones((64, 4), np.int8), "is not zero"),
        ("packed", "weight_global_scale", lambda _: np.ones(1, np.float32), "is not part of"),
        ("zeros", "weight_zero_point", None, "is missing"),
        ("actorder", "weight_g_idx", None, "is missing"),
        ("no groups", "weight_packed", np.copy, "is quantized, but none of the config_groups"),
        ("bytes", "weight", first(8), "holds values that do not fit in num_bits (4)"),
        ("fp8", "weight_scale", None, "is missing"),
        ("fp8", "weight_scale", np.transpose, "has shape [2, 1], expected [1, 2]"),
        ("fp8", "weight", first(np.nan), "holds NaN or infinity"),
        ("fp8", "weight", lambda codes: codes.view(np.int8), "has type I8, not F8_E4M3"),
    ]:
        scheme, parts = schemes[kind]
        changed = {name: values for name, values in parts.items() if name != part}
        model = Checkpoint(tmp_path)
        model.put(DOWN, integers, changed | ({part: change(parts.get(part))} if change else {}))
        with pytest.raises(LoweringError) as refused:
            load(model.write(scheme))[1][OUR_DOWN].whole()
        assert f"tensor {DOWN}.{part} {reason}" in str(refused.value)


def test_codes_without_a_scheme_say_what_the_config_lacks(model, random):
    matrix = drawn(random, (64, 256))
    model.put(DOWN, matrix, as_gptq(matrix))
    assert "codes need a quantization_config" in refusal(model.write(None))


def test_a_quantized_head_cannot_be_tied_to_a_plain_embedding(model, random):
    matrix = drawn(random, (32, 64))
    model.put("lm_head", matrix, as_gptq(matrix))
    config = CONFIG | {"tie_word_embeddings": True, "quantization_config": gptq()}
    assert "but the two differ" in refusal(write(model.folder, config, model.tensors))


def test_an_adapter_on_a_quantized_model_is_refused_by_name(model, tmp_path):
    base = model.write(gptq())
    (tmp_path / "adapter_model.safetensors").touch()
    (tmp_path / "adapter_config.json").write_text(
        f'{{"peft_type": "LORA", "base_model_name_or_path": "{base}"}}'
    )
    assert "an adapter on a quantized model (gptq) is not supported" in refusal(tmp_path)
