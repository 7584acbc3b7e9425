"""Each example writes the text that our own Session writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

import lowering

EXAMPLES = Path(__file__).parent.parent / "examples"
PROMPT = "def fibonacci(n):"


@pytest.fixture(scope="module")
def source(smol, tmp_path_factory):
    """SmolLM2 with a tokenizer.json that cuts prompts, and a BOS that only its settings give."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(Path(smol, name))
    tokenizer = tokenizers.Tokenizer.from_file(f"{smol}/tokenizer.json")
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<filename>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_writes_our_text(command, folder, prompt=PROMPT):
    printed = subprocess.run([*command, folder, prompt], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout == lowering.Session(folder).generate(prompt, 20) + "\n"


@pytest.mark.parametrize("script", ["inference_session.py", "with_genai.py"])
def test_a_python_example(exported, smol, source, script):
    assert_writes_our_text([sys.executable, EXAMPLES / script], exported(smol, "cpu"))
    assert_writes_our_text([sys.executable, EXAMPLES / script], exported(source, "ort"))


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_node_example(exported, source, tmp_path):
    project = shutil.copytree(EXAMPLES / "node", tmp_path / "node")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit"], cwd=project, check=True)
    assert_writes_our_text(["node", project / "generate.js"], exported(source, "ort"))


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_turns_telemetry_off_before_onnxruntime_loads(script):
    program = f"""
import os, runpy, sys
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        os._exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)
sys.addaudithook(watch)
runpy.run_path({str(EXAMPLES / script)!r})
"""
    unset = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", program], env=unset, check=True)
