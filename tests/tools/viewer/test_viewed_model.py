import random
import shutil
from pathlib import Path

import onnx
import pytest

import lowering
from lowering.targets import TARGETS
from lowering.tools.viewer.architecture import architecture
from lowering.tools.viewer.viewed_model import open_viewed_model

CHECKPOINT = Path(__file__).parents[2] / "parity" / "loop-small"


def marked(viewed):
    return {box.title for box in architecture(viewed)[0].boxes if box.kind == "fault"}


def test_a_fault_marks_its_own_part_and_leaves_the_rest_as_configured(config):
    viewed = open_viewed_model(config(intermediate_size=-1))
    assert viewed.faults == (f"{config()}: intermediate_size (-1) is not positive",)
    assert marked(viewed) == {"Feed-forward"}
    assert (len(viewed.decoder.blocks), viewed.decoder.loop_count) == (3, 2)


def test_of_two_fields_that_disagree_only_one_is_replaced(config):
    viewed = open_viewed_model(config(num_key_value_heads=3))
    assert viewed.stand_ins == {"key_value_head_count"}
    assert viewed.notes == ("Drawn as if num_key_value_heads were 1.",)


def test_any_mix_of_bad_values_is_still_drawn(config):
    keys = ["vocab_size", "max_position_embeddings", "hidden_size", "num_attention_heads"]
    keys += ["num_key_value_heads", "num_hidden_layers", "intermediate_size", "head_dim"]
    keys += ["loop_num", "loop_window_size", "rope_theta", "rms_norm_eps", "rope_scaling"]
    choose = random.Random(0)
    for _ in range(40):
        bad = {key: choose.choice([-1, 10**40, "x", [1]]) for key in choose.sample(keys, 4)}
        viewed = open_viewed_model(config(**bad))
        assert viewed.faults, bad
        assert {"Embedding", "Head"} < {box.title for box in architecture(viewed)[0].boxes}, bad


def test_a_checkpoint_with_the_wrong_tensors_is_drawn_from_its_config(tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace('"vocab_size": ', '"vocab_size": 1'))
    viewed = open_viewed_model(str(folder))
    assert any("model.embed_tokens.weight has shape" in fault for fault in viewed.faults)
    assert viewed.steps[-1].name == open_viewed_model(str(CHECKPOINT)).steps[-1].name


def test_a_target_that_refuses_leaves_the_steps_before_it(config):
    viewed = open_viewed_model(config(head_dim=10), "ort")
    assert "head width (10)" in viewed.faults[0]
    assert "fuse_loop_gate" in [step.name for step in viewed.steps]


def test_quantizing_shows_in_the_step_that_chooses_it(config):
    steps = {step.name: step for step in open_viewed_model(config(), precision="int8").steps}
    (head,) = steps["encode_weights"].nodes[-1].weights
    assert head.dtype == "8-bit"
    assert 50 * 64 < head.stored_bytes < 1.2 * 50 * 64


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_ends_on_its_own_file(config, tmp_path, target):
    folder = lowering.export(config(), tmp_path / "export", target, random_weights=0)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.node[-1].name = "renamed since"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    shown = open_viewed_model(str(folder)).steps[-1].nodes
    assert [(n.name, n.op) for n in shown] == [(n.name, n.op_type) for n in model.graph.node]


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_damaged_model_is_refused_by_name(config, tmp_path, content):
    folder = lowering.export(config(), tmp_path / "export", random_weights=0)
    (folder / "model.onnx").write_bytes(content)
    with pytest.raises(lowering.LoweringError, match=r"model\.onnx"):
        open_viewed_model(str(folder))


def test_an_export_takes_no_other_precision(config, tmp_path):
    folder = lowering.export(config(), tmp_path / "export", random_weights=0)
    with pytest.raises(lowering.LoweringError, match="is an export"):
        open_viewed_model(str(folder), precision="fp32")
