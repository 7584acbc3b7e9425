"""The tiny checkpoints depend on each feature, so a parity test would fail without it."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from models import reference_logits
from readers.families.zoo import tiny
from readers.running import IDS
from readers.tiny import load

from lowering.model.decoder import Loop
from lowering.model.parts.block import Branch
from lowering.tools.verify.operations import Operations
from lowering.tools.verify.verification import verify
from lowering.weights.lazy import Weight

_RESULT_NORMS = [{"attention_result_norm": None}, {"feed_forward_result_norm": None}]
_HEAD_NORMS = [{"query_norm": None}, {"key_norm": None}]
LEFT_OUT = {
    "gemma2": [*_RESULT_NORMS, {"gelu": False}, {"multiplier": 1}, {"window": None}],
    "gemma3_text": _HEAD_NORMS,
    "gemma4_text": [{"value_norm": None}, {"output_gain": None}, {"further_branches": ()}],
    "olmo2": _RESULT_NORMS + _HEAD_NORMS,
    "ministral3": [{"query_factor": None}],
    "ouro": [*_RESULT_NORMS, {"before": None}],
    "dory": [*_HEAD_NORMS, {"query_factor": None}, {"gain": None}, {"before": None}],
    "iquestpltcoder": [{"before": None}],
}
CHANGED = {
    "gemma2": [{"score_cap": None}, {"logit_cap": None}, {"score_divisor_squared": 32}],
    "gemma3_text": [{"window_rope_theta": 1e6}, {"rope_scaling": None}],
    "gemma4_text": [{"rope_scaling": None}, {"score_divisor_squared": 16}, {"sliding_window": 6}],
    "phi3": [{"rope_scaling": None}],
    "granitemoehybrid": [{"has_rope": False}],
    "smollm3": [{"blocks_without_rope": ()}],
    "olmo3": [{"rope_scaling": None}],
    "ministral3": [{"query_growth_period": 17}],
    "ouro": [{"loop_count": 2}],
    "dory": [{"loop_count": 1}, {"input_block_count": 0}, {"output_block_count": 0}],
    "iquestpltcoder": [
        {"loop_window": 4},
        {"norm_between_loops": False},
        {"loop_embedding_multiplier": None},
        {"loop_result_multiplier": None},
    ],
}


def cases(table):
    pairs = [(family, change) for family, changes in table.items() for change in changes]
    names = [f"{family}-{next(iter(change))}" for family, change in pairs]
    return pytest.mark.parametrize(("family", "change"), pairs, ids=names)


def everywhere(part, change):
    """Set a field in every part that has it."""
    if isinstance(part, Loop | Branch):
        inner = {name: everywhere(one, change) for name, one in part._asdict().items()}
        return type(part)(**{name: change.get(name, one) for name, one in inner.items()})
    if isinstance(part, tuple):
        return tuple(everywhere(one, change) for one in part)
    if not is_dataclass(part):
        return part
    inner = {one.name: everywhere(getattr(part, one.name), change) for one in fields(part)}
    return replace(part, **{name: change.get(name, one) for name, one in inner.items()})


def error(family, decoder, weights):
    return np.abs(
        reference_logits(decoder, Operations(weights), IDS.tolist()) - tiny(family).logits
    ).max()


@cases(LEFT_OUT)
def test_leaving_out_a_part_moves_the_logits(family, change):
    spec, weights = load(tiny(family).folder)
    assert error(family, everywhere(spec.decoder(), {}), weights) < 1e-3
    assert error(family, everywhere(spec.decoder(), change), weights) > 3e-3


@cases(CHANGED)
def test_another_setting_moves_the_logits(family, change):
    spec, weights = load(tiny(family).folder)
    assert error(family, replace(spec, **change).decoder(), weights) > 3e-3


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "dory", "iquestpltcoder"])
def test_each_small_weight_moves_the_logits(family):
    spec, weights = load(tiny(family).folder)
    for name, weight in weights.items():
        if len(weight.shape) == 1 and name.startswith(("blocks.1.", "block_", "logit_")):
            ones = Weight.computed(weight.shape, lambda shape=weight.shape: np.ones(shape))
            assert error(family, spec.decoder(), weights | {name: ones}) > 3e-3, name


@cases({family: CHANGED[family][:1] for family in ("gemma2", "gemma4_text", "iquestpltcoder")})
def test_verify_fails_an_export_with_another_setting(family, change, exported):
    spec, _ = load(tiny(family).folder)
    report = verify(exported(replace(spec, **change)), spec, random_weights=0, threads=1)
    assert report.first_wrong is not None
