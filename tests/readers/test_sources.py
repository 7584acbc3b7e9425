import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from readers.running import exported, largest_error, logits_of, random_model
from readers.tiny import CONFIG, refusal, spec_of
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM

from lowering.readers import read
from lowering.readers.native import spec_document


def test_a_folder_of_links_with_an_awkward_name_exports_as_real_files(checkpoint):
    folder = checkpoint()
    (folder / "tokenizer.json").write_text(Tokenizer(BPE({"a": 0, "b": 1}, [])).to_str())
    expected = exported(folder, folder).logits([[1, 0]])
    links = folder / "mon modèle [1]"
    links.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (links / name).symlink_to(folder / name)
    session = exported(str(links), links)
    np.testing.assert_array_equal(session.logits([session.tokenizer.encode("ba")]), expected)
    assert not any(path.is_symlink() for path in (links / "export").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_exports(checkpoint, encoding):
    folder = checkpoint()
    plain = spec_of(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert exported(folder, folder).engine.manifest.spec == spec_document(plain)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is not valid JSON"),
        (b'{"model_type": "llama",}', "is not valid JSON"),
        (b"\xff\x80\x80", "is not valid JSON"),
        pytest.param(b"[" * 100_000, "is not valid JSON", id="deep"),
        (b"[]", "is not a JSON object"),
        (b'{"name": "x"}', "has none of the keys"),
    ],
)
def test_a_file_that_is_no_config_is_named(tmp_path, content, fault):
    path = tmp_path / "config.json"
    path.write_bytes(content)
    assert refusal(path).startswith(f"{path}: {fault}")


def test_a_lone_config_has_no_tensors_even_beside_weights(checkpoint):
    assert read(checkpoint() / "config.json").tensors is None


def test_a_spec_is_known_by_its_keys_and_survives_json(config_file):
    scaling = {"type": "yarn", "factor": 2}
    spec = spec_of(config_file(model_type="mistral", rope_scaling=scaling))
    assert spec_of(config_file(asdict(spec))) == spec


def test_an_unknown_key_in_a_spec_is_refused_with_a_guess(config_file):
    path = config_file(asdict(spec_of(config_file())), sliding_windw=4)
    assert "sliding_windw is not a field of the Spec; did you mean sliding_window?" in refusal(path)


@pytest.mark.parametrize(
    "path", ["./a/b", "../a", "/a/b", "a/b/c.json", "a", "a/b.gguf", "a/b.json", "a/b/../c.gguf"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    assert refusal(path) == f"{path}: no such file or folder"


def test_a_weights_file_without_a_config_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert "whole folder" in refusal(tmp_path / "model.safetensors")
    assert "holds no spec.json or config.json or params.json" in refusal(tmp_path)


def test_text_files_come_from_the_same_folder(checkpoint):
    assert read(checkpoint(eos_token_id=[3, 7])).text().end_tokens == (3, 7)


def test_a_local_source_does_not_import_the_hubs_library(checkpoint):
    code = "import sys, lowering.readers as r; r.read(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, checkpoint()], text=True).split()
    assert "lowering.readers.hub" in modules
    assert "huggingface_hub" not in modules


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("name", ["~", "~/config.json"])
def test_a_tilde_is_the_home_folder(checkpoint, monkeypatch, kind, name):
    monkeypatch.setenv("HOME", str(folder := checkpoint()))
    assert spec_of(kind(name)) == spec_of(folder)


@pytest.mark.parametrize("name", ["FSDPQwen3ForCausalLM", "DDPQwen3ForCausalLM", "Qwen3Model"])
@pytest.mark.parametrize("prefix", ["", "model.model."])
def test_a_checkpoint_saved_from_a_wrapper_or_a_bare_decoder_gives_transformers_logits(
    tmp_path, name, prefix
):
    config = CONFIG | {"model_type": "qwen3", "architectures": [name], "tie_word_embeddings": True}
    decoder = random_model(tmp_path, config).model.state_dict()
    save_file(
        {prefix + key: one.numpy() for key, one in decoder.items()}, tmp_path / "model.safetensors"
    )
    expected = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False))
    assert largest_error(exported(tmp_path, tmp_path), expected) < 1e-3


def test_a_bare_decoder_is_refused_if_it_lacks_its_head_or_has_another(checkpoint, tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)
    tensors["score.weight"] = tensors.pop("lm_head.weight")
    message = refusal(checkpoint(architectures=["LlamaModel"]))
    assert "lm_head.weight is missing" in message
    assert "score.weight is not part of the model" in message
