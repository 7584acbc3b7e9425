import codecs

import pytest
from transformers import AutoTokenizer

from lowering.passes.errors import LoweringError
from lowering.source import TextFiles
from lowering.text.chat import load_chat_template
from lowering.text.collect import TEXT_FILES, collect_text_files
from lowering.text.tokenizer import load_tokenizer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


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


def test_end_tokens_come_from_both_configs_and_the_tokenizer(sentencepiece_folder, write_json):
    folder = sentencepiece_folder(eos_token="<|im_end|>")
    write_json(folder / "config.json", eos_token_id=0)
    write_json(folder / "generation_config.json", eos_token_id=[7, 0, 2])
    assert collect_text_files(folder).end_tokens == (0, 2, 7, 321)


def test_a_folder_with_no_tokenizer_gives_only_end_tokens(tmp_path, write_json):
    assert collect_text_files(tmp_path) == TextFiles()
    write_json(tmp_path / "generation_config.json", eos_token_id=5)
    assert collect_text_files(tmp_path) == TextFiles({}, (5,))


def test_a_byte_order_mark_and_crlf_change_nothing(smollm):
    (smollm / "chat_template.jinja").write_bytes(b"one\ntwo")
    clean = collect_text_files(smollm)
    for path in smollm.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert collect_text_files(smollm) == clean


@pytest.mark.parametrize("name", TEXT_FILES)
def test_an_lfs_pointer_is_refused_by_name(sentencepiece_folder, name):
    folder = sentencepiece_folder()
    (folder / name).write_bytes(POINTER)
    with pytest.raises(LoweringError, match=f"{name}: is a Git LFS pointer"):
        collect_text_files(folder)


@pytest.mark.parametrize("content", [b'{"cut": {% o', b"\xff\xfe{\x00", b"[] {{"])
@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_broken_file_is_refused_by_name(sentencepiece_folder, name, content):
    folder = sentencepiece_folder(added_tokens_decoder={})
    (folder / name).write_bytes(content)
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
