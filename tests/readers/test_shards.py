import contextlib
import json
import tracemalloc

import numpy as np
import pytest
import torch
from readers.tiny import INDEX, arrays, load, refusal, write_shards
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch_file

from lowering import LoweringError
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 99\n"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def sharded(config_file, tensors):
    folder = config_file().parent
    write_shards(folder, tensors)
    return folder


def test_mixed_types_are_read_as_they_are_stored(config_file, tensors):
    folder = config_file().parent
    stored = {name: torch.from_numpy(values) for name, values in tensors.items()}
    stored |= {EMBEDDING: stored[EMBEDDING].bfloat16(), HEAD: stored[HEAD].half()}
    save_torch_file(stored, folder / "model.safetensors")
    _, weights = load(folder)
    for name, stored_name, dtype in [
        ("token_embedding.weight", EMBEDDING, BFLOAT16),
        ("language_model_head.weight", HEAD, FLOAT16),
        ("final_norm.scale", "model.norm.weight", FLOAT32),
    ]:
        rows = weights[name].rows(3, 8)
        assert rows.dtype == weights[name].dtype == dtype
        np.testing.assert_array_equal(rows.astype(np.float32), stored[stored_name][3:8].float())


def test_only_the_rows_asked_for_are_read(checkpoint, tensors):
    tensors[EMBEDDING] = tensors[HEAD] = np.ones((100_000, 24), np.float32)
    head = load(checkpoint(vocab_size=100_000))[1]["language_model_head.weight"]
    tracemalloc.start()
    head.rows(50_000, 50_010)
    few_rows = tracemalloc.get_traced_memory()[1]
    head.whole()
    all_rows = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert few_rows < all_rows / 100


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.int32, "I32"), (torch.float64, "F64"), (torch.float8_e4m3fn, "F8")]
)
def test_other_types_are_refused_by_name(config_file, dtype, name):
    folder = config_file().parent
    save_torch_file({HEAD: torch.zeros(20, 24).to(dtype)}, folder / "model.safetensors")
    assert f"tensor {HEAD} has type {name}" in refusal(folder)


def test_tensor_faults_are_listed_together_in_the_files_names(checkpoint, tensors):
    del tensors[HEAD]
    tensors["model.norm.weight"] = np.array(1, np.float32)
    tensors["score.weight"] = np.zeros((0, 2), np.float32)
    message = refusal(checkpoint())
    assert f"model.safetensors: tensor {HEAD} is missing" in message
    assert "model.norm.weight has shape [], expected [24]" in message
    assert "score.weight is not part of the model" in message


def test_stored_rotary_frequencies_are_ignored(checkpoint, tensors):
    plain = arrays(checkpoint())
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(3, np.float64)
    np.testing.assert_equal(arrays(checkpoint()), plain)


@pytest.mark.parametrize("kept", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_model_may_store_its_matrix_under_either_name(checkpoint, tensors, kept):
    matrix = tensors.pop(EMBEDDING)
    del tensors[HEAD]
    tensors |= dict.fromkeys(kept, matrix)
    read = arrays(checkpoint(tie_word_embeddings=True))
    np.testing.assert_array_equal(read["token_embedding.weight"], matrix)


def test_a_tied_model_whose_two_matrices_differ_is_refused(checkpoint, tensors):
    tensors[HEAD] = tensors[EMBEDDING].copy()
    tensors[HEAD][-1, -1] += 1
    assert "but the two differ" in refusal(checkpoint(tie_word_embeddings=True))


def test_shards_give_the_same_weights_as_one_file(sharded, checkpoint):
    from_shards = arrays(sharded)
    (sharded / INDEX).unlink()
    np.testing.assert_equal(from_shards, arrays(checkpoint()))


def test_one_file_goes_before_a_stale_index(sharded, checkpoint, tensors):
    tensors[HEAD] = tensors[HEAD] + 1
    np.testing.assert_array_equal(arrays(checkpoint())["language_model_head.weight"], tensors[HEAD])


def test_a_missing_shard_is_named(sharded):
    (sharded / "two.safetensors").unlink()
    assert refusal(sharded) == f"{sharded / INDEX}: shard two.safetensors is missing"


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_file_that_is_cut_off_is_named(sharded, length):
    shard = sharded / "two.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    assert refusal(sharded).startswith(f"{shard}: is cut off")


@pytest.mark.parametrize("name", ["one.safetensors", INDEX, "config.json"])
def test_a_git_lfs_pointer_is_named(sharded, name):
    (sharded / name).write_text(LFS_POINTER)
    assert refusal(sharded).startswith(f"{sharded / name}: is a Git LFS pointer")


def test_a_tensor_in_two_shards_is_refused(sharded, tensors):
    save_file(tensors, sharded / "two.safetensors")
    assert f"tensor {HEAD} is in both one.safetensors and two.safetensors" in refusal(sharded)


@pytest.mark.parametrize(
    "shard", ["../one.safetensors", "a/../../one.safetensors", "..\\one", "/one", "C:one"]
)
def test_a_shard_name_that_leads_out_of_the_folder_is_refused(sharded, shard):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {HEAD: shard}}))
    assert f"shard {shard} is outside the folder" in refusal(sharded)


@pytest.mark.parametrize(
    "homes", [None, [], {HEAD: 1}, {HEAD: []}, {HEAD: "\0"}, {HEAD: "a" * 999}]
)
def test_a_malformed_index_is_refused(sharded, homes):
    (sharded / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert refusal(sharded).startswith(str(sharded))


def test_pickled_weights_are_refused_by_name(config_file):
    folder = config_file().parent
    (folder / "pytorch_model.bin").touch()
    assert "pickled weights (pytorch_model.bin)" in refusal(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {"data_offsets": [4, 1924]},
        {"data_offsets": [0, -1]},
        {"shape": [20, 25]},
        {"shape": [2**62, 2**62]},
        {"shape": "wide"},
        {"dtype": None},
    ],
)
def test_a_header_that_misplaces_a_tensor_is_refused(checkpoint, entry):
    path = checkpoint() / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[HEAD] |= entry
    header = json.dumps(header).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    assert refusal(path.parent).startswith(f"{path}: is cut off, or is not a safetensors file")


def test_no_damaged_byte_in_the_header_gives_a_traceback(checkpoint):
    path, random = checkpoint() / "model.safetensors", np.random.default_rng(0)
    content = path.read_bytes()
    for at in random.choice(8 + int.from_bytes(content[:8], "little"), 200, replace=False):
        path.write_bytes(content[:at] + bytes([random.integers(32, 127)]) + content[at + 1 :])
        with contextlib.suppress(LoweringError):
            arrays(path.parent)
