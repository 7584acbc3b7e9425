"""Each example writes the text that our own Session writes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lowering

EXAMPLES = Path(__file__).parent.parent / "examples"
PROMPT = "def fibonacci(n):"


def assert_writes_our_text(command, folder):
    printed = subprocess.run([*command, folder, PROMPT], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout == lowering.Session(folder).generate(PROMPT, 20) + "\n"


@pytest.mark.parametrize("target", ["cpu", "ort"])
@pytest.mark.parametrize("script", ["inference_session.py", "with_genai.py"])
def test_a_python_example(exported, smol, script, target):
    assert_writes_our_text([sys.executable, EXAMPLES / script], exported(smol, target))


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_node_example(exported, smol, tmp_path):
    project = shutil.copytree(EXAMPLES / "node", tmp_path / "node")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit"], cwd=project, check=True)
    assert_writes_our_text(["node", project / "generate.js"], exported(smol, "ort"))
