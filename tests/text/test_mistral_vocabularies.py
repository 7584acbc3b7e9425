import base64
import json

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor
from transformers.integrations.mistral.tokenizer import MistralConverter

from lowering.errors import LoweringError
from lowering.text.collect import collect_text_files
from lowering.text.tokenizer import load_tokenizer

MERGED = ["th", "he", "the", " the", "oo", "lo", "loop", "op", "你", "ad", "ea", "re", "unused"]
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in MERGED]
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]
TEKKEN = {
    "config": {
        "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
        "default_vocab_size": 30 + len(PIECES) - 1,
        "default_num_special_tokens": 30,
        "version": "v11",
    },
    "vocab": [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(PIECES)
    ],
    "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(SPECIAL)],
}


def write_tekken(folder, config=None, **changes):
    document = TEKKEN | {"config": TEKKEN["config"] | (config or {})} | changes
    (folder / "tekken.json").write_text(json.dumps(document))
    return folder


def test_tekken_gives_the_ids_of_transformers_after_bos(tmp_path, collected, random_texts):
    theirs = MistralConverter(str(write_tekken(tmp_path) / "tekken.json")).converted()
    folder = collected(tmp_path)
    ours, kept = load_tokenizer(folder), tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in [*random_texts("[INST]", "[THINK]", "<SPECIAL_29>"), "unused"]:
        ids = [1, *theirs.encode(text).ids]
        assert ours.encode(text) == kept.encode(text).ids == ids
        assert ours.decode(ids, skip_special_tokens=False) == f"<s>{text}"
    assert collect_text_files(tmp_path).end_tokens == (2,)


def test_an_early_tekken_file_has_the_usual_special_tokens(tmp_path):
    tokenizer = load_tokenizer(write_tekken(tmp_path, {"version": "v3"}, special_tokens=None))
    assert tokenizer.encode("[/INST][TOOL_CALLS][TOOL_CONTENT]a") == [1, 4, 9, 19, 30 + ord("a")]


@pytest.mark.parametrize(
    ("config", "changes", "fault"),
    [
        ({}, {"special_tokens": None}, "special_tokens is missing, and v11 needs it"),
        ({}, {"special_tokens": []}, "special_tokens has no <s>"),
        ({"default_vocab_size": 999}, {}, r"vocab has 269 tokens, .* \(999\) needs 969"),
        ({"default_num_special_tokens": 2}, {}, r"default_num_special_tokens \(2\)"),
        ({}, {"vocab": TEKKEN["vocab"][1:]}, r"vocab\[0\] has the rank 1"),
        ({"pattern": "("}, {}, "cannot be read"),
    ],
)
def test_a_broken_tekken_file_is_refused(tmp_path, config, changes, fault):
    with pytest.raises(LoweringError, match=rf"tekken\.json: .*{fault}"):
        load_tokenizer(write_tekken(tmp_path, config, **changes))


@pytest.mark.parametrize("version", ["v3", "v7m1"])
def test_a_versioned_model_has_its_control_tokens_read(sentencepiece_folder, collected, version):
    source = sentencepiece_folder(training={"control_symbols": ["[INST]", "[TOOL_CALLS]"]})
    (source / "tokenizer_config.json").unlink()
    path = (source / "tokenizer.model").rename(source / f"tokenizer.model.{version}")
    words = SentencePieceProcessor(str(path)).encode("the loop")
    for tokenizer in map(load_tokenizer, (source, collected(source))):
        assert tokenizer.encode("[INST]the loop</s>") == [1, 3, *words, 2]
        assert tokenizer.decode([4, *words]) == "the loop"
        assert tokenizer.decode([4, *words], skip_special_tokens=False) == "[TOOL_CALLS] the loop"
        assert tokenizer.end_token == 2
