"""Adapters that PEFT saves, held against what PEFT makes of them."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from readers.running import IDS, exported, largest_error, logits_of, random_model
from readers.tiny import CONFIG, arrays, load, refusal
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM

import lowering
from lowering.readers import read
from lowering.readers.families import llama
from lowering.tools.commands.check import check
from lowering.tools.verify.verification import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
ENDS = ["embed_tokens", "lm_head"]
WEIGHTS = "adapter_model.safetensors"

# The base's config, the adapter's, and the vocabulary that it is resized to.
CASES = {
    "plain": ({}, {}, None),
    "qwen3, all linear": ({"model_type": "qwen3"}, {"target_modules": "all-linear"}, None),
    "rank-stabilized": ({}, {"use_rslora": True}, None),
    "patterns": (
        {},
        {"rank_pattern": {"1.self_attn.q_proj": 2, "v_proj": 5}, "alpha_pattern": {"^.*v_proj": 1}},
        None,
    ),
    "some layers": ({}, {"layers_to_transform": 1, "exclude_modules": ["v_proj"]}, None),
    "by regular expression": ({}, {"target_modules": r".*\.0\.mlp\.(up|down)_proj"}, None),
    "embedding and head": ({}, {"target_modules": ENDS}, None),
    "dora": (BIASED, {"target_modules": ["k_proj", "up_proj", *ENDS], "use_dora": True}, None),
    "all biases": (BIASED, {"bias": "all"}, None),
    "its own biases": (BIASED, {"bias": "lora_only", "lora_bias": True}, None),
    "saved modules": ({}, {"modules_to_save": [*ENDS, "norm", "input_layernorm", "mlp"]}, None),
    "resized": ({}, {}, 23),
    "tied": (TIED, {}, None),
    "tied and resized": (TIED, {}, 23),
    "tied, embedding": (TIED, {"target_modules": ["embed_tokens"]}, 23),
    "tied, head": (TIED, {"target_modules": ["lm_head"]}, None),
    "tied, both": (TIED, {"target_modules": ENDS}, None),
    "tied, saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}, None),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"]}, 23),
    "kept tied, factors": (TIED, {"target_modules": ENDS, "ensure_weight_tying": True}, None),
    "kept tied, saved": (TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}, None),
}
STILL_TIED = {"tied", "tied and resized", "kept tied, factors", "kept tied, saved"}


def train(folder, changes=(), settings=(), vocabulary=None, dtype=torch.float32):
    """Save a base and an adapter whose weights all matter, and give PEFT's model as it loads."""
    (base := folder / "base").mkdir()
    random_model(base, CONFIG | dict(changes)).to(dtype).save_pretrained(base)

    def loaded_base():
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, **dict(settings))
    model = peft.get_peft_model(loaded_base(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(loaded_base(), folder / "adapter").requires_grad_(False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    """Copy a plain adapter, with some keys of its config changed."""

    def copy(**changes):
        folder = shutil.copytree(trained / "adapter", tmp_path / "adapter", dirs_exist_ok=True)
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_pefts_logits(tmp_path, case):
    expected = logits_of(train(tmp_path, *CASES[case]))
    session = exported(tmp_path / "adapter", tmp_path)
    assert largest_error(session, expected) < 1e-3
    assert session.engine.manifest.spec["tied_embeddings"] == (case in STILL_TIED)
    unadapted = logits_of(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    )
    assert np.abs(unadapted - expected[:, :20]).max() > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["embedding and head", "dora", "its own biases", "saved modules"])
def test_sixteen_bit_weights_keep_their_type_and_round_as_in_pefts_merge(tmp_path, case, dtype):
    merged = train(tmp_path, *CASES[case], dtype).merge_and_unload().state_dict()
    for name, values in arrays(tmp_path / "adapter").items():
        assert f"torch.{values.dtype}" == str(dtype)
        expected = merged[llama.HUGGING_FACE.tensors.stored_name(name)].float()
        np.testing.assert_array_equal(values.astype(np.float32), expected, name)


def test_a_row_is_the_same_whichever_rows_are_read_with_it(tmp_path):
    train(tmp_path, *CASES["dora"])
    for weight in load(tmp_path / "adapter")[1].values():
        rows = [weight.rows(row, row + 1) for row in range(weight.shape[0])]
        np.testing.assert_array_equal(np.concatenate(rows), weight.whole())


def test_check_verify_and_the_trainer_take_an_adapter(trained, tmp_path, capsys):
    check(str(trained / "adapter"))
    assert "all accounted for" in capsys.readouterr().out
    session = exported(trained / "adapter", tmp_path)
    assert verify(tmp_path / "export", trained / "adapter", threads=1).passed
    assert not verify(tmp_path / "export", trained / "base", threads=1).passed
    loss, _ = lowering.Trainer(trained / "adapter").gradients([IDS[:-1]], [IDS[1:]])
    logits = torch.tensor(session.logits([IDS[:-1]])[0])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[1:]))
    assert loss == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"peft_type": "IA3"}, "peft_type ('IA3') is not supported"),
        ({"task_type": "SEQ_CLS"}, "task_type ('SEQ_CLS') is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights ('pissa') is not supported"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights ('loftq') is not supported"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens ([1]) is not supported"),
        ({"layer_replication": [[0, 2]]}, "layer_replication ([[0, 2]]) is not supported"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices ([1]) is not supported"),
        ({"use_something_new": True}, "use_something_new (True) is not supported"),
        ({"lora_alpha": "many"}, "lora_alpha ('many')"),
        ({"lora_alpha": None}, "lora_alpha (None)"),
        ({"r": 0}, "r (0)"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path (None)"),
        ({"base_model_name_or_path": "/gone"}, "base_model_name_or_path ('/gone') cannot be read"),
        ({"r": 4}, "q_proj.lora_A.weight has shape [3, 24], expected [4, 24]"),
        ({"use_dora": True}, "q_proj.lora_magnitude_vector is missing"),
        ({"target_modules": ["q_proj"]}, "v_proj.lora_A.weight is not part of the model"),
        ({"modules_to_save": ["lm_head"]}, "tensor lm_head.weight is missing"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, changes, fault):
    assert fault in refusal(adapter(**changes))


def test_notes_and_variants_that_are_off_change_nothing(adapter, trained):
    folder = adapter(remarks="checked", use_something_new=False, new_config=None)
    np.testing.assert_equal(arrays(folder), arrays(trained / "adapter"))


def test_a_bias_that_the_base_has_no_place_for_is_refused(tmp_path):
    train(tmp_path, {}, {"lora_bias": True})
    assert "q_proj.lora_B.bias is not part of the model" in refusal(tmp_path / "adapter")


def test_an_adapter_that_holds_nan_is_named(adapter):
    tensors = load_file(path := adapter() / WEIGHTS)
    save_file({name: values * np.nan for name, values in tensors.items()}, path)
    with pytest.raises(lowering.LoweringError, match=f"{WEIGHTS}: tensor .* holds NaN"):
        arrays(path.parent)


def test_pickled_adapter_weights_are_refused(adapter):
    folder = adapter()
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "pickled weights (adapter_model.bin)" in refusal(folder)


def test_an_adapter_beside_a_whole_model_counts_only_if_it_names_that_model(
    adapter, trained, tmp_path
):
    folder = shutil.copytree(trained / "base", adapter(), dirs_exist_ok=True)
    assert "holds both a whole model and adapter_model.safetensors" in refusal(folder)
    adapter(base_model_name_or_path=str(folder))
    np.testing.assert_equal(arrays(folder), arrays(trained / "adapter"))
    (folder / WEIGHTS).unlink()
    np.testing.assert_equal(arrays(folder), arrays(trained / "base"))


def test_the_tokenizer_is_the_adapters_own_or_else_the_bases(adapter, trained, tmp_path):
    def write_tokenizer(folder, vocabulary):
        (folder / "tokenizer.json").write_text(Tokenizer(BPE(vocabulary, [])).to_str())

    base = shutil.copytree(trained / "base", tmp_path / "base")
    write_tokenizer(base, {"a": 0, "b": 1})
    (base / "generation_config.json").write_text('{"eos_token_id": 2}')
    (base / "chat_template.jinja").write_text("the base's")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("for tools")
    folder = adapter(base_model_name_or_path=str(base))
    assert read(folder).text() == read(base).text()

    write_tokenizer(folder, {"a": 1, "c": 0})
    (folder / "tokenizer_config.json").write_text('{"eos_token": "c"}')
    session = exported(folder, tmp_path)
    assert session.tokenizer.encode("a") == [1]
    assert read(folder).text().end_tokens == (0, 2)
    assert "chat_template.jinja" not in read(folder).text().files

    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(lowering.LoweringError, match=f"^{folder / 'tokenizer.json'}: "):
        read(folder).text()
