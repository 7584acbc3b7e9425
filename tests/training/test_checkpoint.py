import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import SafetensorError
from tokenizers import Tokenizer, models

import lowering
from lowering import LoweringError, Trainer
from lowering.readers.loading import open_source, stored_spec
from lowering.storage.manifest import read_manifest
from lowering.training import checkpoint

LOOPED = Path(__file__).parents[1] / "parity" / "loop-small"
TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """Its source has been deleted, and named end tokens in two files."""
    source = tmp_path_factory.mktemp("source")
    shutil.copyfile(LOOPED / "model.safetensors", source / "model.safetensors")
    config = json.loads((LOOPED / "config.json").read_text())
    config["rope_scaling"] = {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
    }
    (source / "config.json").write_text(json.dumps(config | {"eos_token_id": 7}))
    (source / "generation_config.json").write_text('{"eos_token_id": [9], "top_k": 5}')
    (source / "chat_template.jinja").write_text(TEMPLATE)
    Tokenizer(models.BPE({"a": 0, "b": 1}, [])).save(str(source / "tokenizer.json"))
    made = Trainer(source, learning_rate=0.01)
    shutil.rmtree(source)
    return made


def test_the_export_of_a_saved_checkpoint_is_the_trained_model(trainer, tmp_path):
    ids, targets = np.random.default_rng(0).integers(96, size=(2, 2, 20))
    before = trainer.step(ids, targets)
    saved = trainer.save(tmp_path / "new" / "tuned")
    out = lowering.export(saved, tmp_path / "export", target="onnx")
    logits = lowering.Session(out).logits(ids)
    picked = np.take_along_axis(logits, targets[..., None], 2)[..., 0]
    loss = np.mean(np.log(np.exp(logits).sum(2)) - picked)
    assert loss == pytest.approx(trainer.gradients(ids, targets)[0], rel=1e-5)
    assert loss < before - 0.5

    assert stored_spec(out, read_manifest(out)) == trainer.spec
    assert read_manifest(out).end_tokens == (9,)
    assert (out / "chat_template.jinja").read_text() == TEMPLATE
    assert (out / "tokenizer.json").is_file()
    assert json.loads((out / "generation_config.json").read_text())["top_k"] == 5


def test_a_tied_model_with_windows_is_saved_in_an_empty_folder(trainer, tmp_path):
    spec = replace(
        trainer.spec, loop_count=1, loop_window=None, architecture="qwen2", tied_embeddings=True
    )
    spec = replace(spec, block_count=2, sliding_window=4, windowed_blocks=(1,))
    Trainer(spec, random_weights=0).save(tmp_path)
    source, saved_spec = open_source(tmp_path)
    assert saved_spec == spec
    assert source.tensors(spec).stored.keys() == spec.decoder().weight_shapes().keys()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("destination", [".", "model.safetensors"])
def test_nothing_of_the_users_is_replaced(trainer, tmp_path, destination):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(LoweringError, match="is not an empty folder"):
        trainer.save(tmp_path / destination)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_save_that_fails_leaves_nothing(trainer, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.raises(LoweringError, match="could not be written: No space left"):
        trainer.save(tmp_path / "tuned")
    assert not list(tmp_path.iterdir())
