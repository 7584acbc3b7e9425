"""`lowering run` with pipes, terminals and awkward streams."""

import dataclasses
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from models import DENSE, PARITY, drawn, save_checkpoint

import lowering

LOWERING = Path(sys.executable).with_name("lowering")
SPEC = dataclasses.replace(DENSE, vocabulary_size=95, maximum_context=120)


def command(*arguments, piped=b"", stdout=subprocess.PIPE, **variables):
    return subprocess.run(
        [LOWERING, *map(str, arguments)],
        input=piped,
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | variables,
    )


@pytest.fixture
def folder(talker, tmp_path):
    return lowering.export(talker(SPEC), tmp_path / "out")


@pytest.fixture
def session(folder):
    return lowering.Session(folder)


def respell(folder, old, new):
    """Have the model write `new` for the character `old`."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"][new] = tokenizer["model"]["vocab"].pop(old)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Terminal:
    def __init__(self, *arguments):
        self.process, self.end = pty.fork()
        if not self.process:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job's children ignore it
            os.execve(LOWERING, [LOWERING, *map(str, arguments)], os.environ | {"TERM": "dumb"})
        self.type(b"")

    def type(self, keys):
        """Return the lines that are shown up to the next prompt."""
        os.write(self.end, keys)
        shown = b""
        while not shown.endswith(b"\n> "):
            assert select.select([self.end], [], [], 60)[0], shown
            shown += os.read(self.end, 4096)
        return shown.decode(errors="replace").split("\r\n")[1:-1]

    def leave(self):
        os.write(self.end, b"\x04")
        status = os.waitpid(self.process, 0)[1]
        os.close(self.end)
        return status


@pytest.mark.parametrize(
    ("argument", "piped", "prompt"),
    [
        (["Find"], b"one\ntwo\n", "Find\n\none\ntwo"),
        ([], b"\xef\xbb\xbfone\r\n\r\n/clear\r\n", "one\n\n/clear"),
    ],
)
def test_piped_text_is_one_prompt_after_the_argument(folder, argument, piped, prompt):
    respell(folder, "~", "\n")
    result = command("run", folder, *argument, "--max-new-tokens", 9, piped=piped)
    wanted = lowering.Session(folder).generate(f"<user>{prompt}<assistant>", 9)
    assert (result.returncode, result.stdout.decode()) == (0, wanted + "\n")
    assert result.stderr == b"The reply was cut at the limit of --max-new-tokens 9.\n"


@pytest.mark.parametrize(
    ("piped", "message"),
    [(b"caf\xe9", b"not UTF-8"), (b"", b"is empty"), (b"y\n" * 10**6, b"too long")],
    ids=["latin-1", "empty", "endless"],
)
def test_unusable_input_is_refused(folder, piped, message):
    result = command("run", folder, piped=piped)
    assert result.returncode == 2
    assert result.stderr.startswith(b"error: ")
    assert message in result.stderr


def test_run_follows_the_publisher_s_sampling_unless_told_otherwise(folder, session):
    def written(*options):
        result = command("run", folder, "a", "--raw", "--seed", 1, *options)
        assert b"context of 120 tokens" in result.stderr
        return result.stdout.decode().removesuffix("\n")

    assert written("--top-k", 9) == session.generate("a", 200, 1, top_k=9, seed=1)
    settings = {"temperature": 0.7, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.2}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    assert written() == session.generate("a", 200, seed=1, **settings)
    assert written("--top-k", 0) == session.generate("a", 200, seed=1, **settings | {"top_k": None})
    assert written("--temperature", 0) == session.generate("a", 200, repetition_penalty=1.2)


def test_a_chat_remembers_and_outlives_ctrl_c_and_a_full_context(folder, session):
    terminal = Terminal("run", folder, "--max-new-tokens", 8)
    first = terminal.type(b"One\n")[0]
    os.write(terminal.end, b"half typed")
    while not os.read(terminal.end, 100).endswith(b"d"):
        pass
    terminal.type(b"\x03")
    assert "leaves no room" in terminal.type(b"x" * 130 + b"\n")[-1]
    history = f"<user>One<assistant>{first}<user>Two<assistant>"
    assert terminal.type(b"Two\n")[0] == session.generate(history, 8)
    terminal.type(b"Three\n")
    notice, reply, _ = terminal.type(b"And then the fourth\n")
    assert "without its first 6 messages, from 'One' on" in notice
    assert reply == session.generate("<user>And then the fourth<assistant>", 8)
    terminal.type(b"/clear\n")
    assert terminal.type(b"One\n")[0] == first
    assert terminal.leave() == 0


def test_a_reply_s_escape_codes_reach_a_pipe_and_not_a_terminal(folder, session):
    respell(folder, session.generate("<user>1<assistant>", 1), "\x1b]0;é→\x9b")
    terminal = Terminal("run", folder, "--max-new-tokens", 1)
    assert terminal.type(b"1\n")[0] == "\\x1b]0;é→\\x9b"
    terminal.leave()
    narrow = command("run", folder, "1", "--max-new-tokens", 1, PYTHONIOENCODING="cp1252")
    assert (narrow.returncode, narrow.stdout) == (0, b"\x1b]0;\xe9\\u2192\\x9b\n")


def test_escape_codes_in_a_tensor_s_name_are_spelled_out(tmp_path):
    weights = drawn(DENSE)
    weights["\x1b[2Jname"] = weights["final_norm.scale"].copy()
    result = command("check", save_checkpoint(tmp_path / "in", DENSE, weights))
    assert b"\\x1b[2Jname" in result.stderr
    assert b"\x1b" not in result.stderr


@pytest.mark.parametrize(
    "arguments", [["run", "OUT", "a"], ["check", PARITY / "loop-small"], ["--help"]]
)
def test_output_that_cannot_be_written_is_no_failed_verification(folder, arguments):
    arguments = [folder if argument == "OUT" else argument for argument in arguments]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as left:  # noqa: PTH123
        result = command(*arguments, stdout=left)
    assert (result.returncode, result.stderr) == (141, b"")
    with Path("/dev/full").open("wb") as full:
        result = command(*arguments, stdout=full)
    assert result.returncode == 2
    assert result.stderr == b"error: standard output: No space left on device\n"


def test_input_that_cannot_be_read_as_under_nohup_is_none(folder, session):
    with Path(os.devnull).open("wb") as unreadable:
        arguments = [LOWERING, "run", folder, "a", "--raw", "--max-new-tokens", "5"]
        written = subprocess.check_output(arguments, stdin=unreadable, text=True)
    assert written == session.generate("a", 5) + "\n"


def test_a_draft_changes_no_text_and_one_with_another_tokenizer_is_refused(folder, session):
    draft = shutil.copytree(folder, folder.with_name("draft"))
    arguments = "run", folder, "Hi", "--raw", "--max-new-tokens", 40, "--draft", draft
    wanted = session.generate("Hi", 40) + "\n"
    assert command(*arguments).stdout.decode() == wanted
    respell(draft, "~", "zz")
    refused = command(*arguments)
    assert refused.returncode
    assert b"id 94 is 'zz' in the draft" in refused.stderr
    assert command(*arguments, "--no-guess").stdout.decode() == wanted
