import json

import pytest
from gguf import TokenType
from readers.running import exported, random_model
from readers.tiny import CONFIG
from sentencepiece import SentencePieceProcessor
from transformers import GemmaTokenizer, TokenizersBackend

from lowering import LoweringError
from lowering.readers.gguf.pre_tokenizers import RULES
from lowering.readers.gguf.text import read_text_files
from lowering.text.chat import load_chat_template
from lowering.text.collect import collect_text_files
from lowering.text.tokenizer import load_tokenizer
from lowering.tools.benchmarks.gguf_files import write_gguf

CHATML = ["<|im_start|>", "<|im_end|>"]
TINY = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["a", "b", "c", "ab", "abc", "Ã", "©", "e", "Ì", "ģ", "<s>", "<think>", "[PAD12]"],
    "token_type": [TokenType.NORMAL] * 10
    + [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED],
    "merges": ["a b"],
    "bos_token_id": 10,
}


def text_files(vocabulary, template="", architecture="llama"):
    metadata = {f"tokenizer.ggml.{key}": one for key, one in vocabulary.items() if one is not ...}
    metadata |= {"tokenizer.chat_template": template, "general.architecture": architecture}
    return read_text_files("model.gguf", metadata)


@pytest.fixture
def written(tmp_path):
    def write(vocabulary, template="", architecture="llama"):
        (folder := tmp_path / "export").mkdir(exist_ok=True)
        for name, content in text_files(vocabulary, template, architecture).files.items():
            (folder / name).write_bytes(content)
        return folder

    return write


def from_sentencepiece(folder):
    """As the converter has it: every special added token is a control token, even <unk>."""
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))
    pieces = range(3, len(model))
    types = [TokenType.BYTE if model.IsByte(token) else TokenType.NORMAL for token in pieces]
    return {
        "model": "llama",
        "tokens": [*map(model.IdToPiece, range(len(model))), *CHATML, "[PAD322]"],
        "scores": [*map(model.GetScore, range(len(model))), -1e3, -1e3, -1e4],
        "token_type": [TokenType.CONTROL] * 3
        + types
        + [TokenType.CONTROL] * 2
        + [TokenType.UNUSED],
    }


def test_a_published_byte_level_vocabulary_gives_the_publishers_ids(
    published_smollm, written, random_texts
):
    theirs = TokenizersBackend.from_pretrained(published_smollm)
    model = json.loads((published_smollm / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    vocabulary = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": model["merges"]}
    vocabulary["token_type"] = [TokenType.CONTROL] * 17 + [TokenType.NORMAL] * (len(tokens) - 17)
    folder = written(vocabulary | {"bos_token_id": 1, "eos_token_id": 2}, theirs.chat_template)

    ours, reloaded = load_tokenizer(folder), TokenizersBackend.from_pretrained(folder)

    for text in random_texts(*CHATML):
        assert ours.encode(text) == theirs.encode(text) == reloaded.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text), True)
    messages = [{"role": "user", "content": "Hello"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(load_chat_template(folder).render(messages)) == expected


def test_a_gguf_alone_writes_the_text_of_the_folder_it_was_made_from(smollm, tmp_path):
    config = CONFIG | {"vocab_size": 49152, "tie_word_embeddings": True, "eos_token_id": 2}
    random_model(smollm, config).bfloat16().save_pretrained(smollm)
    write_gguf(smollm, tmp_path / "model.gguf")
    ours, theirs = exported(tmp_path / "model.gguf", tmp_path), exported(smollm, smollm)
    messages = [{"role": "user", "content": "2048 你好"}]
    prompt = ours.chat_template.render(messages)
    assert prompt == theirs.chat_template.render(messages)
    assert ours.generate(prompt, 8) == theirs.generate(prompt, 8) != ""


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [
        ({}, {}),
        ({"add_bos_token": False, "add_eos_token": True},) * 2,
        ({"add_space_prefix": False}, {"dummy_prefix": False}),
        ({"metaspace.prepend_scheme": "first"}, {"legacy": False}),
    ],
)
def test_a_sentencepiece_vocabulary_gives_the_ids_of_its_model(
    sentencepiece_folder, written, random_texts, metadata, settings
):
    folder = sentencepiece_folder(**settings)
    theirs = load_tokenizer(folder)
    ours = load_tokenizer(written(from_sentencepiece(folder) | metadata))
    for text in random_texts("<s>", *CHATML):
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode([*ids, 322]) == theirs.decode(ids)


GEMMAS_SYMBOLS = ["\n", "\n\n", "▁▁", "▁▁▁", "</strong>", "<end_of_turn>", "<eos>"]


def test_gemmas_runs_of_white_space_get_the_ids_of_its_model(
    sentencepiece_folder, written, random_texts
):
    training = {"user_defined_symbols": [*GEMMAS_SYMBOLS, "</s>"], "eos_piece": "<stop>"}
    folder = sentencepiece_folder(False, training)
    vocabulary = from_sentencepiece(folder) | {"add_space_prefix": False, "add_bos_token": False}
    for symbol in training["user_defined_symbols"]:
        token = vocabulary["tokens"].index(symbol)
        vocabulary["tokens"][token] = symbol.replace("▁", " ")
        vocabulary["token_type"][token] = TokenType.USER_DEFINED
    template = "{% for message in messages %}{{ message.content }}<end_of_turn>\n{% endfor %}"
    ours = load_tokenizer(export := written(vocabulary, template))
    theirs = SentencePieceProcessor(str(folder / "tokenizer.model"))

    for text in random_texts("\n", " ", "</s>", "</strong>"):
        assert ours.encode(text) == theirs.Encode(text)
    said = "a\n</s>\n\n   b"
    chat = load_chat_template(export).encode(ours, [{"role": "user", "content": said}])
    assert chat == theirs.Encode(f"{said}<end_of_turn>\n")
    assert ours.decode(chat) == f"{said}\n"
    assert theirs.PieceToId("</s>") not in text_files(vocabulary).end_tokens


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_merges_characters_as_its_tokenizer_class_does(written, random_texts, kind):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|tool_call>"]
    merges = [("▁", "▁"), ("\n", "\n"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("e", "▁")]
    pieces = [*"▁\nthe", *map("".join, merges)]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [TokenType.CONTROL] * 5 + [TokenType.USER_DEFINED] + [TokenType.BYTE] * 256
    vocabulary = kind | {
        "tokens": tokens,
        "token_type": types + [TokenType.NORMAL] * len(pieces),
        "merges": list(map(" ".join, merges)),
        "bos_token_id": 2,
        "eos_token_id": 1,
        "add_bos_token": False,
    }
    ours = load_tokenizer(written(vocabulary))
    ids = {text: token for token, text in enumerate(tokens)}
    theirs = GemmaTokenizer(ids, merges, extra_special_tokens=special[-1:])
    for text in random_texts("<|tool_call>", "<eos>", " the  "):
        expected = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [2, *expected]
        assert ours.decode(expected) == theirs.decode(expected, skip_special_tokens=True)


def test_the_tokens_of_phi_3_swallow_the_white_space_after_them(sentencepiece_folder, written):
    vocabulary = from_sentencepiece(sentencepiece_folder())
    phi, other = (load_tokenizer(written(vocabulary, "", name)) for name in ("phi3", "llama"))
    assert (
        phi.encode("<|im_end|>\na") == other.encode("<|im_end|>a") != other.encode("<|im_end|>\na")
    )
    assert phi.encode("<s>\na") == other.encode("<s>\na")


@pytest.mark.parametrize(
    ("architecture", "pre", "ids"),
    [
        ("smollm3", "smaug-bpe", [4]),
        ("llama", "smaug-bpe", [3, 2]),
        ("mistral3", "default", [10, 4]),
    ],
)
def test_a_family_mends_the_rule_that_its_files_name(written, architecture, pre, ids):
    folder = written(TINY | {"pre": pre}, "", architecture)
    assert load_tokenizer(folder).encode("abc") == ids


def test_tokens_without_scores_merge_by_id_with_a_warning(
    sentencepiece_folder, written, random_texts
):
    folder = sentencepiece_folder()
    with pytest.warns(UserWarning, match="scores does not rank the tokens"):
        ours = load_tokenizer(written(from_sentencepiece(folder) | {"scores": [-1e3] * 323}))
    theirs = load_tokenizer(folder)
    assert list(map(ours.encode, random_texts())) == list(map(theirs.encode, random_texts()))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "It|'|S| 12345| camelCase|(|x|)!/|\n|\n|/"),
        ("smollm", "It|'|S| |1|2|3|4|5| camelCase|(|x|)!/|\n|\n|/"),
        ("llama-bpe", "It|'S| |123|45| camelCase|(x|)!/\n\n|/"),
        ("dbrx", "It|'S| |123|45| camelCase|(x|)!/\n\n|/"),
        ("gpt-4o", "It'S| |123|45| camel|Case|(x|)!/\n\n/"),
        ("qwen2", "It|'S| |1|2|3|4|5| camelCase|(x|)!/\n\n|/"),
        ("tekken", "It|'S| |1|2|3|4|5| camel|Case|(x|)!/\n\n/"),
        ("default", "It|'|S| |123|45| camelCase|(|x|)!/|\n\n|/"),
    ],
)
def test_each_pre_tokenizer_cuts_words_its_own_way(name, words):
    text = words.replace("|", "")
    cut = RULES[name].pre_tokenizer().pre_tokenize_str(text)
    assert "|".join(text[start:stop] for _, (start, stop) in cut) == words


@pytest.mark.parametrize(
    ("changes", "text", "ids"),
    [
        ({}, "abc<think><s>", [3, 2, 11, 10]),
        ({"pre": "llama-bpe"}, "abc", [10, 4]),
        ({"pre": "llama-bpe"}, "<s>a", [10, 0]),
        ({"pre": "tekken", "add_bos_token": False}, "abc", [4]),
        ({"add_bos_token": True, "add_eos_token": True, "eos_token_id": 11}, "a", [10, 0, 11]),
        ({}, "e\N{COMBINING ACUTE ACCENT}", [7, 8, 9]),
        ({"pre": "qwen2"}, "e\N{COMBINING ACUTE ACCENT}", [5, 6]),
        ({"padding_token_id": 0, "unknown_token_id": 2**32 - 1}, "ab", [3]),
    ],
)
def test_the_metadata_decides_bos_merging_and_normalizing(written, changes, text, ids):
    assert load_tokenizer(written(TINY | changes)).encode(text) == ids


def test_control_tokens_and_padding_give_no_text(written):
    assert load_tokenizer(written(TINY)).decode([10, 0, 11, 12]) == "a<think>"


def test_end_tokens_come_from_the_keys_and_from_known_control_tokens(written):
    tokens = [*TINY["tokens"][:9], "</s>", "<|im_end|>", "x", "y"]
    vocabulary = TINY | {"tokens": tokens, "eos_token_id": 11, "eot_token_id": 1, "eom_token_id": 2}
    assert text_files(vocabulary).end_tokens == (1, 2, 10, 11)
    assert collect_text_files(written(vocabulary)).end_tokens == (1, 2, 10, 11)


def with_tokens(*texts, kind=TokenType.CONTROL, **keys):
    """TINY with more tokens, from id 13 on."""
    types = TINY["token_type"] + [kind] * len(texts)
    return TINY | {"tokens": [*TINY["tokens"], *texts], "token_type": types} | keys


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL])
@pytest.mark.parametrize(
    "text", ["<|end|>", "<end_of_turn>", "<EOT>", "<|fim_pad|>", "<reponame>", "<|file_sep|>"]
)
def test_an_end_is_known_by_its_spelling_whatever_its_type(written, text, kind):
    vocabulary = with_tokens(text, kind=kind)
    assert text_files(vocabulary).end_tokens == (13,)
    tokenizer = load_tokenizer(written(vocabulary))
    assert (tokenizer.encode(f"a{text}"), tokenizer.decode([0, 13])) == ([0, 13], "a")


@pytest.mark.parametrize(
    ("vocabulary", "ends"),
    [
        (with_tokens("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"), ()),
        (with_tokens("<|fim_pad|>", "x", fim_pad_token_id=14, fim_sep_token_id=3), (3, 14)),
        (with_tokens("<|fim_pad|>", fim_pad_token_id=99), (13,)),
        (with_tokens("<|end|>", "<|return|>", "<|call|>"), (14, 15)),
        (with_tokens("<|end|>", "<|flush|>", "<|calls|>", eot_token_id=13), (14, 15)),
        (with_tokens("<|end|>", "<|return|>"), (13, 14)),
        (with_tokens("</s>", "<|tool_response>"), (14,)),
        (with_tokens("x", eos_token_id=1, eos_token_ids=[13, 4, -1, 99]), (1, 4, 13)),
    ],
)
def test_the_ends_are_those_of_llama_cpp_and_ollama(written, vocabulary, ends):
    assert text_files(vocabulary).end_tokens == ends
    assert collect_text_files(written(vocabulary)).end_tokens == ends


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "mirostat": 0},
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1},
        ),
        ({"temp": 0.0, "top_k": -1}, {"do_sample": False, "top_k": 0}),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_sampling_defaults_get_the_names_of_transformers(given, expected):
    metadata = {f"general.sampling.{key}": value for key, value in given.items()}
    files = read_text_files("model.gguf", metadata).files
    assert json.loads(files["generation_config.json"]) == expected


def test_a_sampling_default_of_the_wrong_type_is_refused_by_key():
    with pytest.raises(LoweringError, match=r"model\.gguf: general\.sampling\.temp"):
        read_text_files("model.gguf", {"general.sampling.temp": "warm"})


def test_the_template_for_tools_is_kept(tmp_path):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in TINY.items()}
    metadata["tokenizer.chat_template"] = "plain"
    metadata["tokenizer.chat_template.tool_use"] = "{{ tools[0].name }}"
    files = read_text_files("model.gguf", metadata).files
    (tmp_path / "chat_template.jinja").write_bytes(files["chat_template.jinja"])
    template, messages = load_chat_template(tmp_path), [{"role": "user", "content": "a"}]
    assert template.render(messages) == "plain"
    assert template.render(messages, tools=[{"name": "add"}]) == "add"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "falcon"}, r"tokenizer\.ggml\.pre \('falcon'\)"),
        ({"model": "t5"}, r"tokenizer\.ggml\.model \('t5'\)"),
        ({"normalizer.lowercase": True}, r"tokenizer\.ggml\.normalizer\.lowercase"),
    ],
)
def test_an_unknown_kind_of_tokenizer_gives_a_warning_and_no_ids(written, changes, cause):
    with pytest.warns(UserWarning, match=f"{cause} is not supported"):
        folder = written(TINY | changes)
    with pytest.raises(LoweringError, match="takes token ids, not text"):
        load_tokenizer(folder)


@pytest.mark.parametrize("name", [..., "default"])
def test_a_file_that_names_no_pre_tokenizer_is_warned_of(written, name):
    with pytest.warns(UserWarning, match="may get other ids than the publisher's"):
        assert load_tokenizer(written(TINY | {"pre": name})).encode("abc") == [3, 2]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"merges": ...}, "merges is missing"),
        ({"merges": ["abc abc"]}, "merges has 'abc abc', which does not join"),
        ({"merges": ["ab"]}, "merges has 'ab ', which does not join"),
        ({"token_type": [1]}, "token_type has 1 entries for 13 tokens"),
        ({"eos_token_id": 13}, "eos_token_id (13) is not one of the 13 tokens"),
        ({"tokens": ["a"] * 13}, "tokens has 'a' 13 times"),
        ({"tokens": 5}, "tokens: Input should be a valid list"),
        ({"model": "llama", "scores": [*range(13)], "token_type": [6] * 13}, "tokens: cannot be"),
    ],
)
def test_a_broken_vocabulary_is_refused_by_key(changes, fault):
    with pytest.raises(LoweringError) as refused:
        text_files(TINY | changes)
    assert str(refused.value).startswith(f"model.gguf: tokenizer.ggml.{fault}")


def test_types_without_tokens_give_no_vocabulary():
    assert not text_files(TINY | {"tokens": ...}).files


def test_a_broken_chat_template_is_refused_by_key():
    with pytest.raises(LoweringError, match=r"model\.gguf: tokenizer\.chat_template: "):
        text_files(TINY, "{% if")
