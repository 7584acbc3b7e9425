import codecs
import json

import pytest
from transformers import AutoTokenizer

from lowering.errors import LoweringError
from lowering.text.chat import load_chat_template
from lowering.text.collect import TEXT_FILES, collect_text_files
from lowering.text.files import TextFiles
from lowering.text.tokenizer import VOCABULARY_FILES, load_tokenizer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def put(folder, name, content):
    """Write a file, and see to it that it is the one to be read."""
    if name in VOCABULARY_FILES:
        (folder / "tokenizer.model").unlink()
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)


def test_the_collected_files_are_enough_to_chat(published_smollm, tmp_path):
    for name, content in collect_text_files(published_smollm).files.items():
        (tmp_path / name).write_bytes(content)
    messages = [{"role": "user", "content": "Hello"}]
    theirs = AutoTokenizer.from_pretrained(published_smollm)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    prompt = load_chat_template(tmp_path).render(messages)
    assert load_tokenizer(tmp_path).encode(prompt) == expected


def test_a_sentencepiece_model_is_kept_only_when_it_is_alone(converted_folder):
    alone = converted_folder.with_name("sentencepiece")
    model = (alone / "tokenizer.model").read_bytes()
    (converted_folder / "tokenizer.model").write_bytes(model)
    assert collect_text_files(alone).files["tokenizer.model"] == model
    assert "tokenizer.model" not in collect_text_files(converted_folder).files


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": [7, 2]}, [2, 7, 321]),
        ({"eos_token_id": 0}, [0, 321]),
        ({"eos_token_id": []}, [9, 321]),
        ({"eos_token_id": None}, [9, 321]),
        ({"top_k": 5}, [9, 321]),
    ],
)
def test_the_model_configs_end_counts_only_if_the_generation_config_names_none(
    sentencepiece_folder, write_json, generation, expected
):
    folder = sentencepiece_folder(eos_token="<|im_end|>")
    write_json(folder / "config.json", eos_token_id=9)
    write_json(folder / "generation_config.json", **generation)
    text = collect_text_files(folder)
    assert list(text.end_tokens) == expected
    assert json.loads(text.files["generation_config.json"]) == generation | {
        "eos_token_id": expected
    }


def test_a_folder_with_no_tokenizer_keeps_its_generation_config(tmp_path, write_json):
    assert collect_text_files(tmp_path) == TextFiles()
    write_json(tmp_path / "generation_config.json", eos_token_id=5, top_k=3)
    text = collect_text_files(tmp_path)
    assert text.end_tokens == (5,)
    assert json.loads(text.files["generation_config.json"]) == {"eos_token_id": [5], "top_k": 3}


def test_an_old_checkpoint_has_its_sampling_defaults_in_the_model_config(tmp_path, write_json):
    write_json(tmp_path / "config.json", temperature=0.5, top_k=None, hidden_size=8)
    kept = collect_text_files(tmp_path).files["generation_config.json"]
    assert json.loads(kept) == {"temperature": 0.5}
    write_json(tmp_path / "generation_config.json")
    assert not collect_text_files(tmp_path).files


def test_a_byte_order_mark_and_crlf_change_nothing(smollm):
    (smollm / "chat_template.jinja").write_bytes(b"one\ntwo")
    clean = collect_text_files(smollm)
    for path in smollm.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert collect_text_files(smollm) == clean


@pytest.mark.parametrize("name", TEXT_FILES)
def test_an_lfs_pointer_is_refused_by_name(sentencepiece_folder, name):
    folder = sentencepiece_folder()
    put(folder, name, POINTER)
    with pytest.raises(LoweringError, match=f"{name}: is a Git LFS pointer"):
        collect_text_files(folder)


@pytest.mark.parametrize("content", [b'{"cut": {% o', b"\xff\xfe{\x00", b"[] {{"])
@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_broken_file_is_refused_by_name(sentencepiece_folder, name, content):
    folder = sentencepiece_folder(added_tokens_decoder={})
    put(folder, name, content)
    with pytest.raises(LoweringError, match=f"{name}: "):
        collect_text_files(folder)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_sentencepiece_model_is_refused(sentencepiece_folder, kept):
    model = sentencepiece_folder(legacy=False) / "tokenizer.model"
    content = model.read_bytes()
    model.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(LoweringError, match=r"tokenizer\.model: cannot be read"):
        collect_text_files(model.parent)


def test_a_link_to_a_missing_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "gone")
    with pytest.raises(LoweringError, match=r"tokenizer\.json: cannot be read"):
        collect_text_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "field"),
    [("generation_config.json", "eos_token_id"), ("tokenizer_config.json", "add_bos_token")],
)
def test_a_value_of_the_wrong_type_is_refused_by_field(smollm, write_json, name, field):
    write_json(smollm / name, **{field: "</s>"})
    with pytest.raises(LoweringError, match=f"{name}: {field}: "):
        collect_text_files(smollm)
