import gguf
import numpy as np
import onnx_ir
import pytest
import torch
from readers.gguf.writing import contents, converted, random_blocks, write_file
from readers.running import IDS, PARITY, exported, largest_error, logits_of, random_model, recorded
from readers.tiny import CONFIG, spec_of

from lowering.readers.native import spec_document
from lowering.targets import TARGETS

BASE = {**CONFIG, "num_attention_heads": 8, "head_dim": 16}
ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.5}

# A config's changes, and the metadata that stands for them.
CASES = {
    "llama with biases": ({"attention_bias": True, "mlp_bias": True, "rope_theta": 50.0}, {}),
    "llama 3, tied": ({"rope_scaling": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}, {}),
    "mistral with linear rope": (
        {
            "model_type": "mistral",
            "sliding_window": 4,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
        {"llama.attention.sliding_window": 4, "llama.rope.scaling.factor": 4.0},
    ),
    "qwen2 with yarn": (
        {"model_type": "qwen2", "rope_scaling": YARN | ORIGINAL},
        {
            "qwen2.rope.scaling.type": "yarn",
            "qwen2.rope.scaling.factor": 4.0,
            "qwen2.rope.scaling.original_context_length": 16,
            "qwen2.rope.scaling.yarn_beta_fast": 2.0,
            "qwen2.rope.scaling.yarn_beta_slow": 0.5,
            "qwen2.rope.scaling.yarn_attn_factor": 1.1386,
        },
    ),
    "llama from Ollama": (
        {},
        {
            "llama.attention.head_dim": 16,
            "llama.attention.value_length": 16,
            "llama.rope.dimension_count": 3,
            "llama.attention.layer_norm_epsilon": 1e-5,
        },
    ),
    "qwen3": ({"model_type": "qwen3"}, {}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder, (changes, more_metadata) = tmp_path_factory.mktemp("gguf"), CASES[request.param]
    model = random_model(folder, BASE | changes)
    metadata, tensors = converted(BASE | changes, model.state_dict())
    if model.model.rotary_emb.rope_type == "llama3":
        unscaled = 1e4 ** -(np.arange(8, dtype=np.float32) / 8)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq.numpy()
    return write_file(folder / "model.gguf", metadata | more_metadata, tensors), logits_of(model)


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_gives_the_logits_of_the_checkpoint_it_was_converted_from(case, target, tmp_path):
    path, expected = case
    assert largest_error(exported(path, tmp_path, target), expected) < 1e-3


@pytest.mark.parametrize("target", TARGETS)
def test_the_looped_layout_gives_the_recorded_logits(tmp_path, target):
    session = exported(PARITY / "loop-small.gguf", tmp_path, target)
    assert session.engine.manifest.spec == spec_document(spec_of(PARITY / "loop-small"))
    assert largest_error(session, *recorded("loop-small")) < 1e-3


@pytest.mark.filterwarnings("ignore:.*are dequantized")
def test_each_nvfp4_matrix_is_multiplied_by_its_scale(tmp_path):
    config = CONFIG | {"hidden_size": 64, "intermediate_size": 64, "attention_bias": True}
    model, random = random_model(tmp_path, config), np.random.default_rng(0)
    packed, scales = {}, {}
    for name, weight in model.state_dict().items():
        if weight.ndim == 2 and "embed" not in name:
            packed[name] = random_blocks(random, "NVFP4", weight.shape)
            scales[name] = random.uniform(2, 6, 1).astype(np.float32)
            values = gguf.dequantize(packed[name], gguf.GGMLQuantizationType.NVFP4)
            weight.copy_(torch.from_numpy(values * scales[name]))
    metadata, tensors = converted(config, model.state_dict())
    for (name, blocks), scale in zip(
        converted(config, packed)[1].items(), scales.values(), strict=True
    ):
        module = name.removesuffix(".weight")
        tensors |= {name: ("NVFP4", blocks), f"{module}.scale": scale}
        tensors[f"{module}.input_scale"] = scale / 7
    session = exported(write_file(tmp_path / "model.gguf", metadata, tensors), tmp_path)
    assert largest_error(session, logits_of(model)) < 1e-3


def test_every_tensor_of_an_80_block_looped_model_is_used(tmp_path):
    metadata, small = contents(PARITY / "loop-small.gguf")
    random = np.random.default_rng(0)
    shapes = {
        name.replace("blk.0.", f"blk.{block}."): values.shape
        for name, values in small.items()
        for block in range(80)
        if not name.startswith(("blk.1.", "blk.2."))
    }
    tensors = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    markers = np.arange(1, 884, dtype=np.float32) / 4096
    for values, marker in zip(tensors.values(), markers, strict=True):
        values.flat[0] = marker
    path = write_file(tmp_path / "deep.gguf", metadata | {"llama.block_count": 80}, tensors)

    session = exported(path, tmp_path)

    initializers = onnx_ir.load(tmp_path / "export/model.onnx").graph.initializers.values()
    used = np.concatenate([one.const_value.numpy().ravel() for one in initializers if one.uses()])
    assert set(markers.tolist()) <= set(used[used * 4096 % 1 == 0].tolist())
    assert largest_error(session, session.logits([IDS[:12]])[0], IDS[:12]) < 1e-3
