"""Dory's released layout, and its number of loops."""

import re

import pytest
from readers.families.zoo import tiny
from readers.running import largest_error, logits_of
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import lowering
from lowering.tools.verify.verification import verify
from lowering.tools.viewer.architecture import architecture
from lowering.tools.viewer.viewed_model import open_viewed_model


def released_name(name):
    def numbered(found):
        module, second = {
            "self_attn": ("mixer", 0),
            "mlp": ("mixer", 1),
            "lambda_1": ("attn_alpha", 0),
            "lambda_2": ("mlp_alpha", 1),
        }[found[2]]
        return f"layers.{2 * int(found[1]) + second}.{module}"

    name = name.replace("self_attn.gate_proj", "self_attn.g_proj").replace(
        "embed_tokens", "embeddings"
    )
    return re.sub(r"layers\.(\d+)\.(\w+)", numbered, name).replace("model.", "backbone.")


@pytest.mark.parametrize("loops", [1, 4])
def test_a_released_checkpoint_runs_as_many_loops_as_the_user_chooses(tmp_path, loops):
    model = tiny("dory").model
    model.config.save_pretrained(tmp_path)
    tensors = {released_name(name): one for name, one in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, n_recurrent_loops=loops)
    folder = lowering.export(tmp_path, tmp_path / "out", loops=loops)
    assert largest_error(lowering.Session(folder), logits_of(oracle.requires_grad_(False))) < 1e-3
    assert verify(folder, tmp_path, threads=1).passed


@pytest.mark.parametrize(
    ("family", "loops", "reason"),
    [("dory", 0, r"loops \(0\) is not positive"), ("ouro", 2, "can be chosen only for dory")],
)
def test_other_choices_are_refused(tmp_path, family, loops, reason):
    with pytest.raises(lowering.LoweringError, match=reason):
        lowering.export(tiny(family).folder, tmp_path / "out", loops=loops)


def test_only_the_middle_blocks_are_drawn_as_a_loop():
    figure, _ = architecture(open_viewed_model(str(tiny("dory").folder)))
    assert [frame.title for frame in figure.frames] == ["Block 0", "Loop 1", "Loop 2", "Block 3"]
