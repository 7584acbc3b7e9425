"""Granite against transformers."""

import numpy as np
import pytest
from readers.running import largest_error, logits_of, random_model
from readers.tiny import CONFIG, refusal, spec_of
from transformers import AutoConfig

from lowering.targets import TARGETS
from lowering.tools.verify.verification import verify

MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "tie_word_embeddings": True}
GRANITE = CONFIG | SIZES | MULTIPLIERS | {"model_type": "granite"}


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "biased"])
def granite(request, tmp_path_factory):
    """A checkpoint and its logits."""
    folder = tmp_path_factory.mktemp("granite")
    biases = dict.fromkeys(["attention_bias", "mlp_bias"], request.param)
    model = random_model(folder, GRANITE | biases)
    model.save_pretrained(folder)
    return folder, logits_of(model)


def test_an_export_gives_the_logits_of_transformers(granite, opened):
    folder, expected = granite
    assert largest_error(opened(folder), expected) < 1e-3


@pytest.mark.parametrize("key", MULTIPLIERS)
def test_each_multiplier_moves_the_logits(tmp_path, key):
    neutral = 16**-0.5 if key == "attention_multiplier" else 1
    true, wrong = (logits_of(random_model(tmp_path, GRANITE | c)) for c in ({}, {key: neutral}))
    assert np.abs(true - wrong).max() > 1e-2


@pytest.mark.parametrize("target", TARGETS)
def test_verify_passes_an_int8_export(granite, exported, target):
    assert verify(exported(granite[0], target, "int8"), granite[0], threads=1).faults == []


@pytest.mark.parametrize("key", MULTIPLIERS)
def test_verify_fails_an_export_with_another_multiplier(tmp_path, exported, key):
    for name, factor in (("source", 1), ("other", 1.5)):
        random_model(tmp_path, GRANITE | {key: MULTIPLIERS[key] * factor}).save_pretrained(
            tmp_path / name
        )
    assert verify(exported(tmp_path / "other", "cpu", "int8"), tmp_path / "source").faults


def test_absent_multipliers_get_the_defaults_of_transformers(config_file):
    path = config_file(model_type="granite")
    spec, config = spec_of(path), AutoConfig.from_pretrained(path.parent)
    assert spec.embedding_multiplier == config.embedding_multiplier
    assert spec.attention_multiplier == config.attention_multiplier
    assert spec.residual_multiplier == config.residual_multiplier
    assert spec.logit_divisor == config.logits_scaling


@pytest.mark.parametrize("value", [0, -1, None, "high", float("inf")])
def test_a_multiplier_that_is_no_positive_number_is_refused_by_its_key(config_file, value):
    assert "logits_scaling (" in refusal(config_file(GRANITE, logits_scaling=value))
