"""Exports, loaded by onnxruntime-genai as they are."""

import json
import shutil

import emulation
import numpy as np
import onnxruntime_genai as genai
import pytest
from models import PARITY, expected

import lowering
from lowering.exporting.genai import refresh_library
from lowering.ops.library import library_path
from lowering.tools.benchmarks.accuracy import mean_kl

LOOP_SMALL = PARITY / "loop-small"


@pytest.fixture(params=["cpu", "ort", "cuda"])
def looped(request, exported, tmp_path):
    """The `cuda` export runs on the CPU provider, with the emulated kernels as its library."""
    folder = exported(LOOP_SMALL, request.param)
    if request.param == "cuda":
        folder = shutil.copytree(folder, tmp_path / "copy")
        config = json.loads((folder / "genai_config.json").read_text())
        library = shutil.copy(emulation.library(), folder / "emulated.so")
        config["model"]["decoder"]["session_options"] = {"custom_ops_library": library.name}
        (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def generator(folder, **search):
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(**search)
    return genai.Generator(model, parameters)


def assert_parity(folder):
    (ids, logits), running = expected("loop-small"), generator(folder)
    for start, end in ((0, 30), (30, 31), (31, 32), (32, 48)):
        running.append_tokens(ids[0, start:end].astype(np.int32))
        np.testing.assert_allclose(running.get_logits()[0, 0], logits[0, end - 1], atol=1e-3)


def test_a_looped_model_gives_its_logits(looped):
    assert_parity(looped)


def test_each_row_of_a_right_padded_batch_equals_its_solo_run(looped):
    prompts = [list(range(1, 31)), list(range(40, 52))]
    running = generator(looped, batch_size=2)
    running.append_tokens(np.int32([prompts[0], prompts[1] + [0] * 18]))
    session = lowering.Session(looped)
    for _ in range(30):
        wanted = [session.logits([prompt])[0, -1] for prompt in prompts]
        np.testing.assert_allclose(running.get_logits()[:, 0], wanted, atol=1e-3)
        running.generate_next_token()
        for prompt, token in zip(prompts, running.get_next_tokens(), strict=True):
            prompt.append(token)


@pytest.mark.parametrize("target", ["cpu", "ort"])
def test_a_real_model_gives_the_logits_that_it_gives_in_a_session(exported, smol, target):
    folder = exported(smol, target)
    session, running = lowering.Session(folder), generator(folder, max_length=128)
    ids = session.tokenizer.encode("def mean(values):\n    return sum(values) / len(values)\n" * 3)
    got = []
    for chunk in (ids[:-8], *([token] for token in ids[-8:])):
        running.append_tokens(np.int32(chunk))
        got.append(running.get_logits()[0, 0])
    assert mean_kl(session.logits([ids])[0, -9:], np.array(got)) < 1e-3


def test_a_cpu_export_runs_without_the_library_and_refresh_puts_it_back(exported, tmp_path):
    folder = shutil.copytree(exported(LOOP_SMALL), tmp_path / "copy")
    config = json.loads((folder / "genai_config.json").read_text())
    library = folder / config["model"]["decoder"]["session_options"].pop("custom_ops_library")
    config["search"]["top_k"] = 7
    (folder / "genai_config.json").write_text(json.dumps(config))
    library.write_text("another platform's")
    assert_parity(folder)

    refresh_library(folder)
    refreshed = json.loads((folder / "genai_config.json").read_text())
    assert library.read_bytes() == library_path().read_bytes()
    assert refreshed["model"]["decoder"]["session_options"]["custom_ops_library"] == library.name
    assert refreshed["search"]["top_k"] == 7
    assert_parity(folder)
