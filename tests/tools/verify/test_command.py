import json
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import lowering
from lowering.tools.commands import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["lowering", "verify", "--threads", "1", *map(str, arguments)]
        )
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def out(looped_source, tmp_path):
    return lowering.export(looped_source, tmp_path / "out")


def add_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "tide": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def test_a_true_export_exits_with_0_and_prints_every_measure(command, out, looped_source):
    code, printed, _ = command(out, looped_source, "--provider", "cpu")
    assert code == 0
    for label in ("seeded", "logit error", "KL", "top-1", "greedy text", "perplexity", "passed"):
        assert label in printed


def test_a_wrong_export_exits_with_1_and_names_the_block(command, looped, looped_source, forge):
    out = forge(looped.changed(loop_window=9), looped_source)
    code, printed, _ = command(out, looped_source, "--tokens", 20)
    assert code == 1
    assert printed.endswith("the first block that departs is block 0 of loop 1\n")
    code, printed, _ = command(out, looped_source, "--tokens", 20, "--json")
    report = json.loads(printed)
    assert (code, report["passed"]) == (1, False)
    assert (report["first_wrong_block"], report["first_wrong_loop"]) == (0, 1)


def test_random_weights_pass_with_their_own_seed_alone(command, looped_source, tmp_path):
    spec = looped_source / "spec.json"
    out = lowering.export(spec, tmp_path / "out", random_weights=5)
    assert command(out, spec, "--tokens", 20, "--random-weights", 5)[0] == 0
    assert command(out, spec, "--tokens", 20, "--random-weights", 6)[0] == 1
    assert command(out, spec)[0] == 2


def test_a_short_text_is_scored_alone_and_extended_past_the_window(
    command, out, looped_source, tmp_path
):
    add_tokenizer(out)
    (text := tmp_path / "text").write_text("the tide and the tide")
    extended = json.loads(command(out, looped_source, "--text", text, "--json")[1])
    alone = json.loads(command(out, looped_source, "--text", text, "--tokens", 5, "--json")[1])
    assert extended["coverage"]["text_tokens"] == 5
    assert extended["coverage"]["windows"][0]["passed"]
    perplexity = alone["quality"]["source_perplexity"]
    assert extended["quality"]["source_perplexity"] == pytest.approx(perplexity, 1e-4)


def test_unusable_input_is_refused_by_name(command, out, looped_source, tmp_path):
    def refusal(*arguments):
        code, printed, errors = command(*arguments)
        assert (code, printed) == (2, "")
        return errors

    (empty := tmp_path / "empty").touch()
    assert "is not an export" in refusal(tmp_path, looped_source)
    assert "tokens (513)" in refusal(out, looped_source, "--tokens", 513)
    assert "'abacus'" in refusal(out, looped_source, "--provider", "abacus")
    assert "has no tokenizer" in refusal(out, looped_source, "--text", empty)
    add_tokenizer(out)
    assert "two tokens or more" in refusal(out, looped_source, "--text", empty)
    assert "absent" in refusal(out, looped_source, "--text", tmp_path / "absent")
    (out / "model.onnx").write_bytes(b"not a model")
    assert "model.onnx" in refusal(out, looped_source)
