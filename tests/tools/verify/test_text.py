import json

import pytest
from tokenizers import Tokenizer

import lowering
from lowering.tools.verify.verification import verify


def swap_ids(document, first, second):
    ids = document["model"]["vocab"]
    ids[first], ids[second] = ids[second], ids[first]
    return document


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("tokenizer.json", lambda t: json.dumps(swap_ids(json.loads(t), "e", "t")), "other ids"),
        ("tokenizer.json", lambda t: json.dumps(swap_ids(json.loads(t), "|", "~")), "id 92"),
        ("chat_template.jinja", lambda t: t.replace("<assistant>", "<bot>"), "chat template"),
        ("lowering.json", lambda t: json.dumps(json.loads(t) | {"end_tokens": [3]}), "end tokens"),
    ],
)
def test_text_that_is_not_the_source_s_fails(talker, tmp_path, name, edit, words):
    source = talker(end_tokens=[5])
    path = lowering.export(source, tmp_path / "out") / name
    path.write_text(edit(path.read_text()))
    (fault,) = verify(path.parent, source, tokens=4, threads=1).faults
    assert words in fault.message


def test_files_that_are_saved_another_way_or_that_the_source_lacks_get_notes(talker, tmp_path):
    source = talker()
    template = (source / "chat_template.jinja").rename(tmp_path / "template")
    out = lowering.export(source, tmp_path / "out")
    template.rename(out / "chat_template.jinja")
    (out / "tokenizer.json").write_text((out / "tokenizer.json").read_text() + "\n")
    report = verify(out, source, tokens=4, threads=1)
    assert report.passed
    assert report.notes == [
        "tokenizer.json has changed since the export was made",
        "the export's chat template was not checked, as the source has none",
    ]


@pytest.mark.parametrize(
    ("name", "key"), [("lowering.json", "end_tokens"), ("tokenizer.json", "added_tokens")]
)
def test_an_export_that_lost_the_end_of_a_turn_fails(talker, tmp_path, name, key):
    source = talker(end_tokens=[5, 95])
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(source / "tokenizer.json"))
    path = lowering.export(source, tmp_path / "out") / name
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {key: document[key][:-1]}))
    path.with_name("tokenizer_config.json").write_text("{}")  # it would declare the token again
    (fault,) = verify(path.parent, source, tokens=4, threads=1).faults
    assert "end tokens" in fault.message or "as one token" in fault.message
