"""Whole quantized models, against transformers running the weights that their codes mean."""

import numpy as np
import pytest
import torch
from readers.quantized.writing import (
    CONFIG,
    DOWN,
    OUR_DOWN,
    Checkpoint,
    as_awq,
    as_compressed,
    as_gptq,
    compressed,
    drawn,
    gptq,
    write,
)
from readers.running import IDS, largest_error, logits_of
from readers.tiny import arrays, load
from transformers import AutoConfig, AutoModelForCausalLM

from lowering.readers import read

pytestmark = pytest.mark.filterwarnings("ignore:.*(are dequantized|only the text model)")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A model with a matrix in each kind of layout, and one in none, and its logits."""
    model, random = Checkpoint(tmp_path_factory.mktemp("mixed")), np.random.default_rng(0)
    kinds = {
        "q_proj": {"symmetric": True},
        "k_proj": {"size": 32},
        "v_proj": {"bits": 8},
        "o_proj": {"bits": 3},
        "up_proj": {"size": 32, "permuted": True},
    }
    rules = {}
    for module, shape in model.projections.items():
        kind = kinds.get(module.rpartition(".")[2], {})
        matrix = drawn(random, shape, **kind)
        model.put(module, matrix, as_gptq(matrix))
        rules[module] = {"bits": matrix.bits, "group_size": kind.get("size", 64)}
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG)).requires_grad_(False)
    theirs.load_state_dict({name: torch.tensor(one) for name, one in model.plain.items()})
    return model.write(gptq(dynamic=rules)), logits_of(theirs.eval())


@pytest.mark.parametrize("opened", ["cpu", "cuda-bodies", "ort", "onnx"], indirect=True)
def test_an_export_of_the_codes_is_the_model(mixed, opened):
    source, expected = mixed
    # Products with codes round their inputs to 8 bits.
    assert largest_error(opened(source), expected, IDS) < 0.03 * np.abs(expected).max()


@pytest.mark.parametrize("opened", ["cpu"], indirect=True)
def test_at_fp32_nothing_is_rounded(mixed, opened):
    source, expected = mixed
    assert largest_error(opened(source, "fp32"), expected) < 1e-4


def test_joined_tensors_are_split_with_their_codes(tmp_path, random):
    config = CONFIG | {"model_type": "phi3"}
    model = Checkpoint(tmp_path / "codes", config)
    for module, shape in model.projections.items():
        matrix = drawn(random, shape)
        model.put(module, matrix, as_awq(matrix))
    weights = load(model.write({"quant_method": "awq", "group_size": 64}))[1]
    assert weights["blocks.0.attention.value.weight"].quantization
    for name, values in arrays(write(tmp_path / "plain", config, model.plain)).items():
        np.testing.assert_array_equal(weights[name].whole(), values)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_model_gives_its_text_part(tmp_path, random, prefix):
    text = CONFIG | {"model_type": "mistral"}
    model, matrix = Checkpoint(tmp_path, text), drawn(random, (64, 256), symmetric=True)
    model.put(DOWN, matrix, as_compressed(matrix))
    tensors = {name.replace("model.", prefix): one for name, one in model.tensors.items()}
    tensors["vision_tower.dense.weight_packed"] = np.ones(2, np.int32)
    scheme = compressed(num_bits=4, group_size=64)
    scheme["config_groups"]["group_0"]["targets"] = [r"re:model\.language_model\.layers"]
    config = {"model_type": "mistral3", "text_config": text, "quantization_config": scheme}
    np.testing.assert_array_equal(
        arrays(write(tmp_path, config, tensors))[OUR_DOWN], matrix.values()
    )


@pytest.mark.parametrize("permuted", [False, True])
def test_the_config_alone_foretells_the_size(model, random, permuted):
    matrix = drawn(random, (64, 256), symmetric=True, permuted=permuted)
    model.put(DOWN, matrix, as_gptq(matrix))
    source = model.write(gptq(desc_act=permuted))
    bits = 8 * load(source)[1][OUR_DOWN].nbytes / matrix.codes.size
    assert read(source / "config.json").config.scheme.estimated_bits() == bits
