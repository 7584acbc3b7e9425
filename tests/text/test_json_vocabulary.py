import random

import pytest
import tokenizers
from transformers import TokenizersBackend

from lowering.text.tokenizer import load_tokenizer


def assert_same_as_transformers(folder, texts):
    # AutoTokenizer rebuilds the pipeline from the class name, and so loses SmolLM2's digit rule.
    ours, theirs = load_tokenizer(folder), TokenizersBackend.from_pretrained(folder)
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text
        assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids), text


def test_a_byte_level_vocabulary_matches_transformers(published_smollm, random_texts):
    assert_same_as_transformers(published_smollm, random_texts("<|im_start|>", "<|im_end|>"))


def test_a_byte_fallback_vocabulary_matches_transformers(converted_folder, random_texts):
    assert_same_as_transformers(converted_folder, random_texts("</s>", "<|im_end|>"))


def test_any_ids_decode_as_the_library_decodes_them(published_smollm):
    ours = load_tokenizer(published_smollm)
    theirs = tokenizers.Tokenizer.from_file(str(published_smollm / "tokenizer.json"))
    everything = list(range(theirs.get_vocab_size()))
    single_bytes = random.Random(0).choices(range(260), k=20_000)
    for ids in (everything, single_bytes):
        assert ours.decode(ids) == theirs.decode(ids)


def test_saved_truncation_and_padding_are_switched_off(smollm):
    saved = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    ids = saved.encode("one two three four five").ids
    saved.enable_truncation(3)
    saved.enable_padding(length=16)
    saved.save(str(smollm / "tokenizer.json"))
    assert load_tokenizer(smollm).encode("one two three four five") == ids


def test_the_settings_can_make_a_token_of_the_file_special(smollm, write_json):
    saved = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    saved.add_tokens(["<end>"])
    saved.save(str(smollm / "tokenizer.json"))
    declared = {49152: {"content": "<end>", "special": True, "lstrip": True, "normalized": False}}
    write_json(smollm / "tokenizer_config.json", added_tokens_decoder=declared)
    assert load_tokenizer(smollm).encode("a <end>") == [81, 49152]
    assert_same_as_transformers(smollm, ["a <end> b"])


def test_a_token_declared_only_in_the_settings_is_read(smollm, write_json):
    declared = {49152: {"content": "<think>", "special": False}}
    write_json(smollm / "tokenizer_config.json", added_tokens_decoder=declared)
    assert load_tokenizer(smollm).encode("<think>") == [49152]
    assert_same_as_transformers(smollm, ["a <think> b<|im_end|>"])


@pytest.mark.parametrize(
    ("name", "switches", "expected"),
    [
        ("LlamaTokenizerFast", {"add_bos_token": True}, [1, 81]),
        ("LlamaTokenizer", {"add_bos_token": True, "add_eos_token": True}, [1, 81, 2]),
        ("LlamaTokenizer", {}, [81]),
        ("GPT2Tokenizer", {"add_bos_token": True}, [81]),
    ],
)
def test_llamas_switches_add_what_the_file_does_not(smollm, write_json, name, switches, expected):
    write_json(smollm / "tokenizer_config.json", tokenizer_class=name, **switches)
    tokenizer = load_tokenizer(smollm)
    assert tokenizer.encode("a") == expected
    assert tokenizer.encode("<|im_start|>a").count(1) == 1
    assert tokenizer.encode("a", add_special_tokens=False) == [81]


def test_llamas_switch_takes_away_the_files_bos(converted_folder, write_json):
    bos, *ids = load_tokenizer(converted_folder).encode("the loop")
    write_json(converted_folder / "tokenizer_config.json", add_bos_token=False)
    assert (bos, load_tokenizer(converted_folder).encode("the loop")) == (1, ids)
