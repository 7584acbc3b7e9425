"""The text part of multimodal checkpoints, against transformers' whole models."""

import json
from itertools import product

import pytest
import torch
from readers.families.configs import SIZES, config_of
from readers.running import exported, largest_error, logits_of
from readers.tiny import refusal
from transformers import AutoConfig, AutoModelForImageTextToText

from lowering.readers import read

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
WHOLES = {
    "gemma3": (config_of("gemma3_text"), _VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": (config_of("gemma4_text"), _VISION | {"head_dim": 8, "position_embedding_size": 4}),
    "mistral3": (config_of("ministral3"), _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": (
        SIZES | {"head_dim": 16, "rope_scaling": _AXES, "eos_token_id": 7},
        {
            "hidden_size": 16,
            "intermediate_size": 16,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    ),
}


@pytest.mark.parametrize(("kind", "own_head"), [*product(WHOLES, [False]), ("mistral3", True)])
def test_an_export_gives_the_text_logits_and_says_what_is_left_out(tmp_path, kind, own_head):
    text, vision = WHOLES[kind]
    text = text | {"pad_token_id": 0}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    if own_head:  # as after loading an untied checkpoint, whose config still says that it is tied
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5 if parameter.ndim == 1 else 2.5 / parameter.shape[1] ** 0.5)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="its vision part is left out"):
        session = exported(tmp_path, tmp_path)
    assert largest_error(session, logits_of(model)) < 1e-3


def test_the_end_token_may_stand_in_the_text_config(tmp_path):
    config = {"model_type": "qwen3_vl", "text_config": WHOLES["qwen3_vl"][0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read(tmp_path).text().end_tokens == (7,)


def test_a_text_model_with_vision_tensors_is_refused(checkpoint, tensors):
    tensors["vision_tower.weight"] = tensors["model.norm.weight"]
    assert "vision_tower.weight is not part" in refusal(checkpoint())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"text_config": None}, "text_config is missing"),
        ({"text_config": {"model_type": "qwen3_moe"}}, "model_type ('qwen3_moe')"),
        ({"text_config": {}, "architectures": ["ShieldGemma2ForImageClassification"]}, "Shield"),
    ],
)
def test_another_model_in_the_same_wrapper_is_refused(config_file, changes, reason):
    assert reason in refusal(config_file({"model_type": "gemma3"}, **changes))
