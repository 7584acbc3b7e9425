import pytest
from sentencepiece import SentencePieceProcessor
from transformers import LlamaTokenizer
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from lowering.errors import LoweringError
from lowering.text.tokenizer import load_tokenizer

SPECIAL = ("</s>", "<|im_start|>", "<|im_end|>")
IQUEST = {"tokenizer_class": "IQuestCoderTokenizer", "add_bos_token": False}


def bare_model(folder):
    return SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def assert_same_ids(folder, theirs, texts):
    ours = load_tokenizer(folder)
    for text in texts:
        expected = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=False) == expected, text


@pytest.mark.parametrize("dummy_prefix", [True, False])
@pytest.mark.parametrize("settings", [IQUEST, IQUEST | {"legacy": False}, {"legacy": True}, {}])
def test_text_between_added_tokens_goes_to_the_model_as_it_is(
    sentencepiece_folder, random_texts, settings, dummy_prefix
):
    folder = sentencepiece_folder(dummy_prefix, **settings)
    theirs = SentencePieceBackend.from_pretrained(folder, legacy=True)
    assert_same_ids(folder, theirs, random_texts(*SPECIAL))


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_an_added_token_treats_its_neighbours_as_its_flags_say(
    sentencepiece_folder, random_texts, flag
):
    folder = sentencepiece_folder(**IQUEST, flags={"</s>": {flag: True}})
    theirs = SentencePieceBackend.from_pretrained(folder)
    assert_same_ids(folder, theirs, random_texts(*SPECIAL))


@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": False},
        {"legacy": False, "add_prefix_space": False},
        {"legacy": True, "add_prefix_space": False},
    ],
)
def test_llama_switches_drop_the_space_after_added_tokens(
    sentencepiece_folder, random_texts, settings
):
    folder = sentencepiece_folder(**settings)
    # Before a leading space, transformers 5 omits the prefix that SentencePiece adds.
    texts = [text for text in random_texts(*SPECIAL) if not text.startswith(" ")]
    assert_same_ids(folder, LlamaTokenizer.from_pretrained(folder), texts)


def test_a_leading_space_is_kept_beside_the_prefix(sentencepiece_folder):
    folder = sentencepiece_folder(legacy=False, add_bos_token=False)
    assert load_tokenizer(folder).encode(" the loop") == bare_model(folder).encode(" the loop")


def test_iquest_prefix_space_goes_before_every_stretch(sentencepiece_folder):
    folder = sentencepiece_folder(False, **IQUEST, add_prefix_space=True)
    model = bare_model(folder)
    expected = [*model.encode(" the"), 321, *model.encode(" loop")]
    assert load_tokenizer(folder).encode("the<|im_end|>loop") == expected


@pytest.mark.parametrize(
    ("settings", "bos", "eos"),
    [({}, True, False), (IQUEST, False, False), ({"add_eos_token": True}, True, True)],
)
def test_bos_and_eos_are_added_as_the_settings_say(sentencepiece_folder, settings, bos, eos):
    folder = sentencepiece_folder(**settings)
    expected = bare_model(folder).encode("the loop", add_bos=bos, add_eos=eos)
    assert load_tokenizer(folder).encode("the loop") == expected


@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_ids_decode_to_the_text_they_came_from(sentencepiece_folder, random_texts, dummy_prefix):
    folder = sentencepiece_folder(dummy_prefix)
    ours, model = load_tokenizer(folder), bare_model(folder)
    for text in random_texts():
        assert ours.decode([1, *model.encode(text), 321]) == text


def test_a_model_with_no_settings_is_a_llama_tokenizer(sentencepiece_folder):
    folder = sentencepiece_folder()
    (folder / "tokenizer_config.json").unlink()
    expected = bare_model(folder).encode("the loop", add_bos=True, add_eos=True)
    assert load_tokenizer(folder).encode("the loop</s>") == expected


def test_added_tokens_are_read_from_the_older_files(sentencepiece_folder, write_json):
    folder = sentencepiece_folder(added_tokens_decoder={}, add_bos_token=False)
    write_json(folder / "added_tokens.json", **{"<end>": 320, "<end>s": 321})
    write_json(folder / "special_tokens_map.json", eos_token={"content": "<end>", "rstrip": True})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<end> <end>s") == [320, 321]
    assert tokenizer.decode([320, 321]) == "<end>s"
    assert tokenizer.end_token == 320


def test_a_tokenizer_class_that_we_do_not_know_is_refused(sentencepiece_folder):
    with pytest.raises(LoweringError, match=r"tokenizer_config\.json: tokenizer_class \(Own\)"):
        load_tokenizer(sentencepiece_folder(tokenizer_class="Own"))


def test_gemmas_class_adds_bos_and_no_space(sentencepiece_folder):
    folder = sentencepiece_folder(dummy_prefix=False, tokenizer_class="GemmaTokenizer")
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))
    expected = [1, *model.Encode("the"), 321, *model.Encode("the")]
    assert load_tokenizer(folder).encode("the<|im_end|>the") == expected
