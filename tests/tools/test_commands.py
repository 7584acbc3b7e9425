"""The commands, run as users run them."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from models import DENSE, LOOPED, PARITY, drawn, save_checkpoint

import lowering

LOOP_SMALL = PARITY / "loop-small"


def run(command, *arguments, typed=None):
    program = Path(sys.executable).with_name(command)
    return subprocess.run(
        [program, *map(str, arguments)], input=typed or "", capture_output=True, text=True
    )


@pytest.fixture
def folder(talker, tmp_path):
    return lowering.export(talker(LOOPED), tmp_path / "out")


def test_the_main_job_writes_a_python_function(smol, tmp_path):
    exporting = run("export-onnx", smol, "-o", tmp_path / "smol")
    assert (exporting.returncode, exporting.stdout) == (0, "")
    prompt = "Write a Python function that reverses a string."
    reply = run("lowering", "run", tmp_path / "smol", prompt, "--max-new-tokens", 60)
    assert reply.returncode == 0
    assert reply.stderr == "The reply was cut at the limit of --max-new-tokens 60.\n"
    assert "def reverse_string(" in reply.stdout


def test_a_refusal_lists_every_fault_in_the_users_names_and_leaves_nothing(tmp_path):
    config = json.loads((LOOP_SMALL / "config.json").read_text())
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config | {"num_key_value_heads": 3, "rms_norm_eps": 0}))
    out = ["-o", tmp_path / "out", "--random-weights", 0]
    for arguments in (["check", path], ["export", path, *out]):
        result = run("lowering", *arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert result.stderr.splitlines() == [
            f"error: {path}: rms_norm_eps (0.0) is not a finite, positive float32 number",
            f"error: {path}: num_attention_heads (4) is not a multiple of num_key_value_heads (3)",
        ]
    assert list(tmp_path.iterdir()) == [path]


def test_check_prints_the_size_and_the_cache_cost():
    lines = dict(
        line.split(maxsplit=1) for line in run("lowering", "check", LOOP_SMALL).stdout.splitlines()
    )
    assert lines["parameters"] == "105,100 (420.4 kB)"
    assert lines["tensors"] == "36, all accounted for"
    # Keys and values of 2 heads of 16 floats: 3 full caches, and 3 rings of 8 + 16 slots.
    assert lines["cache"].startswith("768 bytes a token and 18.4 kB for the windows")


@pytest.mark.parametrize(("bias", "value_bytes"), [(1, 2), (300, 4)])
def test_check_prints_the_cache_that_a_large_key_bias_widens(bias, value_bytes, tmp_path):
    spec = dataclasses.replace(DENSE, query_key_value_bias=True)
    weights = drawn(spec, dtype=np.dtype(np.float16))
    weights["blocks.1.attention.key.bias"][3] = bias
    source = save_checkpoint(tmp_path / "source", spec, weights)
    inputs = ir.load(lowering.export(source, tmp_path / "out") / "model.onnx").graph.inputs
    caches = [value for value in inputs if value.name.startswith("past_key_values")]
    assert {cache.dtype.itemsize for cache in caches} == {value_bytes}
    per_token = sum(cache.shape[1] * cache.shape[3] * value_bytes for cache in caches)
    assert f" {per_token} bytes a token" in run("lowering", "check", source).stdout


def test_run_applies_the_chat_template_unless_it_is_raw(folder):
    session = lowering.Session(folder)
    chatted = run("lowering", "run", folder, "Hi", "--system", "Be", "--max-new-tokens", 9)
    assert chatted.stdout == session.generate("<system>Be<user>Hi<assistant>", 9) + "\n"
    options = ["--raw", "--max-new-tokens", 9, "--temperature", 1, "--seed", 3]
    raw = run("lowering", "run", folder, "Hi", *options)
    assert raw.stdout == session.generate("Hi", 9, 1, seed=3) + "\n"


def test_run_says_when_an_export_has_no_tokenizer(exported):
    result = run("lowering", "run", exported(LOOP_SMALL), "Hi")
    assert result.returncode == 2
    assert "has no tokenizer" in result.stderr


def test_bench_reports_each_prompt_as_json(folder):
    options = ["--prompt-tokens", 8, "--prompt-tokens", 20, "--steps", 2, "--json"]
    report = json.loads(run("lowering", "bench", folder, *options).stdout)
    assert [row["prompt_tokens"] for row in report["runs"]] == [8, 20]
    for row in report["runs"]:
        seconds = row["time_to_first_token_seconds"]
        assert row["prompt_tokens_per_second"] * seconds == pytest.approx(row["prompt_tokens"])
    assert report["peak_memory_bytes"] > 10_000_000


def test_running_a_model_imports_neither_torch_nor_the_compiler(folder):
    script = (
        "import sys, lowering.tools.commands; lowering.Session(sys.argv[1]).generate('a');"
        "print(*{'torch', 'transformers', 'onnx', 'onnxscript'} & sys.modules.keys())"
    )
    assert run("python", "-c", script, folder).stdout == "\n"
