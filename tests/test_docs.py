"""The examples in the README and the docs, run as they are written."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import emulation
import pytest
from models import DENSE, PARITY, drawn, save_checkpoint

import lowering

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/cuda.md"})]
# Installing, testing and benchmarking are CI's own steps, and so is what needs a GPU.
_NOT_RUN = re.compile(r"pip |pytest|python -m")


def examples(page):
    """Yield each fenced example's language and text, with shell lines cut at `&&`."""
    for language, text in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M):
        parts = re.split(r"\n| && ", text.strip()) if language == "sh" else [text]
        yield from (
            (language, one) for one in parts if language != "sh" or not _NOT_RUN.search(one)
        )


@pytest.fixture(scope="module")
def stand_ins(smol, tmp_path_factory):
    """A folder with the files that the examples name. A local path goes before a hub id."""
    folder = tmp_path_factory.mktemp("docs")
    spec = dataclasses.replace(DENSE, vocabulary_size=49152, model_width=32, maximum_context=300)
    tiny = save_checkpoint(folder / "HuggingFaceTB" / "SmolLM2-360M-Instruct", spec, drawn(spec))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smol) / name, tiny)
    template = json.loads((tiny / "tokenizer_config.json").read_text())["chat_template"]
    reads_all = "{{ tools | tojson if tools }}{{ enable_thinking }}"
    (tiny / "chat_template.jinja").write_text(reads_all + template)
    shutil.copytree(tiny, tiny.with_name("SmolLM2-135M-Instruct"))
    shutil.copytree(PARITY / "loop-small", folder / "looped-model")
    shutil.copy(ROOT / "README.md", folder / "notes.txt")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_a_page_s_examples_run_in_order(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if 'Session("smol")' in page.read_text():
        lowering.export("HuggingFaceTB/SmolLM2-360M-Instruct", "smol")
    names = {}
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
        else:
            subprocess.run(text, shell=True, check=True, stdin=subprocess.DEVNULL)


def test_the_files_that_extend_the_compiler_work_where_the_docs_put_them(tmp_path):
    for folder in ("lowering", "ops", "passes", "tools", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    page = (ROOT / "docs/architecture.md").read_text()
    files = dict(re.findall(r"^```python file=(\S+)\n(.*?)^```", page, re.S | re.M))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    tests = [name for name in files if name.startswith("tests/")]
    generic = "tests/ops/test_traits.py", "tests/training/test_gradient_rules.py"
    chosen = "arcee or scale_before or SquaredRelu"
    command = [sys.executable, "-m", "pytest", "-v", "-n0", *tests, *generic, "-k", chosen]
    environment = os.environ | {"LOWERING_EMULATION": str(emulation.library())}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
    assert all(f"{name}::" in ran.stdout for name in (*tests, *generic))
