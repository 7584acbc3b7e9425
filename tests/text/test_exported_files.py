"""Other programs get a Session's ids from the files of an export."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from lowering.text.chat import load_chat_template
from lowering.text.collect import collect_text_files
from lowering.text.tokenizer import load_tokenizer

TEXTS = ["one two three four five six", "a", "<think>It's  12345<|im_end|>"]
THINK = {49152: {"content": "<think>", "special": False}}


def left_from_training(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(3)
    saved.enable_padding(length=16)
    saved.model.dropout = 0.9
    saved.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, [1], []),
        (
            {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True},
            [],
            [2],
        ),
        ({"add_bos_token": True, "add_prefix_space": True, "split_special_tokens": True}, [], []),
    ],
)
def test_every_reader_gets_the_same_ids(smollm, collected, write_json, settings, before, after):
    plain = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    plain.add_tokens(["<think>"])
    expected = [[*before, *plain.encode(text).ids, *after] for text in TEXTS]
    left_from_training(smollm)
    write_json(smollm / "tokenizer_config.json", added_tokens_decoder=THINK, **settings)

    folder = collected(smollm)

    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [library.encode(text).ids for text in TEXTS] == expected
    for tokenizer in (load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)):
        assert list(map(tokenizer.encode, TEXTS)) == expected
    stated = json.loads((folder / "tokenizer_config.json").read_bytes())  # which genai follows
    assert (stated["add_bos_token"], stated["add_eos_token"]) == (bool(before), bool(after))


def test_a_file_that_needs_no_change_is_the_publishers(published_smollm):
    kept = collect_text_files(published_smollm).files["tokenizer.json"]
    assert kept == (published_smollm / "tokenizer.json").read_bytes()


def test_transformers_gets_the_defaults_of_a_lone_sentencepiece_model(
    sentencepiece_folder, collected
):
    source = sentencepiece_folder()
    text = "the<|im_end|>loop"
    expected = load_tokenizer(source).encode(text)
    assert AutoTokenizer.from_pretrained(collected(source)).encode(text) == expected


@pytest.mark.parametrize("kind", ["converted", "sentencepiece"])
def test_collecting_an_exports_files_again_changes_nothing(converted_folder, collected, kind):
    source = converted_folder.with_name(kind)
    assert collect_text_files(collected(source)) == collect_text_files(source)


def test_a_template_that_is_outranked_is_left_behind(sentencepiece_folder, collected):
    source = sentencepiece_folder(chat_template="old")
    (source / "chat_template.jinja").write_text("new")
    folder = collected(source)
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_bytes())
    assert load_chat_template(folder).render([{"role": "user", "content": "a"}]) == "new"
