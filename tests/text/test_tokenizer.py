import subprocess
import sys

import pytest

from lowering.errors import LoweringError
from lowering.text.tokenizer import TextStream, load_tokenizer


@pytest.fixture(params=["published_smollm", "converted_folder", "sentencepiece_folder"])
def tokenizer(request):
    folder = request.getfixturevalue(request.param)
    return load_tokenizer(folder() if callable(folder) else folder)


def streamed(tokenizer, prompt_ids, ids):
    stream = tokenizer.stream(prompt_ids)
    return [*map(stream.push, ids), stream.finish()]


def test_streamed_text_continues_the_prompt(tokenizer, random_texts):
    prompt_ids = tokenizer.encode("the")
    for text in random_texts():
        ids = tokenizer.encode(f"the {text}")
        assert "".join(streamed(tokenizer, prompt_ids, ids[len(prompt_ids) :])) == f" {text}"


def test_a_character_appears_as_soon_as_its_last_token_does(tokenizer):
    prompt_ids = tokenizer.encode("the")
    ids = tokenizer.encode("the🦩")[len(prompt_ids) :]
    assert len(ids) > 1
    assert streamed(tokenizer, prompt_ids, ids) == [""] * (len(ids) - 1) + ["🦩", ""]


def test_stopping_inside_a_character_spoils_only_that_character(tokenizer):
    ids = tokenizer.encode("你好🦩")[:-1]
    *pieces, last = streamed(tokenizer, [], ids)
    assert ("".join(pieces), last) == ("你好", "\ufffd")
    assert tokenizer.decode(ids) == "你好\ufffd"


def test_a_special_token_does_not_swallow_the_next_space(tokenizer):
    prompt_ids = tokenizer.encode("the")
    ids = tokenizer.encode("the loop")[len(prompt_ids) :]
    assert "".join(streamed(tokenizer, [*prompt_ids, tokenizer.end_token], ids)) == " loop"


def test_special_tokens_are_shown_when_asked_for(tokenizer):
    prompt_ids = tokenizer.encode("the", add_special_tokens=False)
    ids = tokenizer.encode("the<|im_end|>", add_special_tokens=False)
    assert tokenizer.decode(ids) == "the"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "the<|im_end|>"
    assert tokenizer.stream(prompt_ids, skip_special_tokens=False).push(ids[-1]) == "<|im_end|>"


def test_ids_that_the_tokenizer_lacks_give_no_text(tokenizer):
    ids = [token for known in tokenizer.encode("the 🦩 loop") for token in (200_000, known)]
    assert tokenizer.decode(ids) == "the 🦩 loop"


def test_a_long_run_of_stray_bytes_is_not_held_back():
    class StrayBytes:
        def is_special(self, token):
            return False

        def spell(self, token, opens_text):
            return b"\x80"

    stream = TextStream(StrayBytes(), [])
    assert {stream.push(0) for _ in range(100)} == {"\ufffd"}


@pytest.mark.parametrize("kind", ["converted", "sentencepiece"])
def test_there_is_exactly_one_bos(converted_folder, kind):
    tokenizer = load_tokenizer(converted_folder.with_name(kind))
    for text, add_special_tokens in [("the", True), ("<s>the", True), ("<s>the", False)]:
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        assert (ids[0], ids.count(1)) == (1, 1)
    assert tokenizer.encode("<s><s>") == [1, 1]


def test_text_that_is_not_unicode_is_refused(tokenizer):
    with pytest.raises(LoweringError, match=r"not valid Unicode: '\\udce9' at character 3"):
        tokenizer.encode("caf\udce9")


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(LoweringError, match=r"has no tokenizer\.json or tokenizer\.model"):
        load_tokenizer(tmp_path)


def test_handling_text_does_not_load_the_compiler():
    program = (
        "import sys, lowering.text.tokenizer, lowering.text.chat, lowering.runtime.sampling;"
        "assert not {'onnx', 'onnx_ir', 'onnxscript', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
