"""`cuda` exports on onnxruntime's real CUDA provider, where it loads: on a GPU, or on the dry one.

The dry GPU computes nothing. It shows where nodes land, and what a run asks of the device.
"""

import ctypes
import dataclasses
import gc
import itertools
import json
import runpy
import sys
from pathlib import Path

import dry_gpu
import numpy as np
import onnxruntime
import pytest
from models import (
    DENSE,
    HAS_CUDA,
    HAS_GPU,
    LOOPED,
    PARITY,
    WINDOWED,
    drawn,
    expected,
    save_checkpoint,
)
from readers.families.configs import config_of
from readers.gguf.writing import contents, random_blocks, write_file
from readers.tiny import spec_of

import lowering
from lowering.runtime.buffers import DeviceBuffer
from lowering.runtime.engine import provider_list
from lowering.tools.benchmarks.accuracy import mean_kl
from lowering.tools.verify.verification import verify
from lowering.weights.lazy import BFLOAT16

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="the CUDA provider does not load here")
on_the_dry_gpu = pytest.mark.skipif(not dry_gpu.PRESENT, reason="needs the dry GPU's journal")
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")

SPECS = {
    "dense": DENSE,
    "windowed": WINDOWED,
    "looped": LOOPED,
    "three loops": dataclasses.replace(LOOPED, loop_count=3, loop_window=2048, head_width=128),
    "qwen2": dataclasses.replace(DENSE, query_key_value_bias=True, tied_embeddings=True),
    "qwen3": dataclasses.replace(DENSE, query_key_norm=True, head_width=24),
}
FAMILIES = [
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "phi3",
    "olmo3",
    "ministral3",
    "dory",
    "iquestpltcoder",
]
MODELS = [
    *itertools.product(FAMILIES, ["bf16"]),
    *itertools.product(SPECS, ("fp32", "fp16", "bf16", "int8", "int4")),
    ("gguf with offsets", "keep"),
    ("large key bias", "keep"),
]
EXAMPLE = Path(__file__).parents[2] / "examples" / "cuda_graph.py"


@pytest.fixture(params=MODELS, ids="-".join)
def folder(request, exported, tmp_path):
    name, precision = request.param
    if name in FAMILIES:
        (tmp_path / "config.json").write_text(json.dumps(config_of(name)))
        spec = dataclasses.replace(spec_of(tmp_path / "config.json"), vocabulary_size=97)
        return exported(spec, "cuda", precision)
    makers = {"gguf with offsets": quantized_gguf, "large key bias": biased_checkpoint}
    return exported(SPECS.get(name) or makers[name](tmp_path), "cuda", precision)


def biased_checkpoint(folder):
    spec = dataclasses.replace(LOOPED, query_key_value_bias=True)
    weights = drawn(spec, dtype=BFLOAT16)
    weights["blocks.0.attention.key.bias"][7] = 300
    return save_checkpoint(folder / "in", spec, weights)


def quantized_gguf(folder):
    metadata, tensors = contents(PARITY / "loop-small.gguf")
    random, kinds = np.random.default_rng(0), itertools.cycle(["Q4_1", "Q5_1", "Q8_0"])
    for name, values in tensors.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            tensors[name] = (kind := next(kinds)), random_blocks(random, kind, values.shape)
    return write_file(folder / "model.gguf", metadata, tensors)


def journal():
    return [line.split() for line in dry_gpu.journal()]


def test_only_arithmetic_on_shapes_is_left_to_the_cpu(folder, tmp_path):
    options = lowering.session_options("cuda")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = lowering.Session(folder, "cuda")
    inference = onnxruntime.InferenceSession(folder / "model.onnx", options, provider_list("cuda"))
    session.engine = dataclasses.replace(session.engine, inference=inference)
    session.sequence().feed(range(40))

    events = json.loads(Path(inference.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    on_the_cpu = [node for node in nodes if node["provider"] != "CUDAExecutionProvider"]
    assert len(nodes) > 20
    assert [node["op_name"] for node in on_the_cpu if int(node["output_size"]) > 24] == []
    assert not [node for node in nodes if node["op_name"].startswith("Memcpy")]
    assert {t for node in on_the_cpu for x in node["input_type_shape"] for t in x} <= {
        "int32",
        "int64",
    }


@on_the_dry_gpu
def test_a_step_stays_on_one_stream_and_moves_only_its_inputs_and_logits(folder):
    session = lowering.Session(folder, "cuda")
    sequence = session.sequence()
    for ids in (range(40), [1]):
        sequence.feed(ids)
    gc.collect()
    journal()
    sequence.feed([2])

    entries = journal()
    if session.engine.manifest.spec["architecture"] in ("gemma4", "iquestpltcoder"):
        # A block that attends to another's cache copies it first.
        entries = [entry for entry in entries if entry[:2] != ["copy", "device->device"]]
    work = [i for i, entry in enumerate(entries) if entry[0] in ("launch", "product")]
    during = entries[work[0] : work[-1] + 1]
    assert {entry[0] for entry in during} <= {"launch", "product", "memset"}
    (stream,) = {entry[-1] for entry in during if entry[1] != "cublasLtMatmul"}
    assert stream != "0"
    assert not [entry for entry in entries if entry[0] in ("allocate", "free", "error")]
    copied = sorted(int(entry[2]) for entry in entries if entry[0] == "copy")
    lengths = [8] * bool(session.interface.rope_switch)
    assert copied == sorted([8, 8, *lengths, 8 * 42, 4 * session.interface.vocabulary_size])


@on_the_dry_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
def test_chunks_trimmed_to_nothing_and_ragged_batches_launch_nothing_invalid(exported, precision):
    spec = dataclasses.replace(LOOPED, maximum_context=8192, query_key_norm=True)
    session = lowering.Session(exported(spec, "cuda", precision), "cuda")
    journal()
    assert session.sequence().feed([1] * 5000).shape == (97,)
    attends = [entry for entry in journal() if entry[0] == "launch" and "finish" in entry[1]]
    # Of three chunks only the last reaches the second loop. In float32 the first is ours too.
    assert len(attends) == spec.block_count * (4 if precision == "fp32" else 1)
    assert session.logits([[1] * 70, [2]]).shape == (2, 70, 97)
    assert not [entry for entry in journal() if entry[0] == "error"]


@on_the_dry_gpu
@pytest.mark.parametrize("precision", ["bf16", "int4"])
def test_weights_that_the_loops_share_are_on_the_device_once(exported, precision):
    spec = dataclasses.replace(LOOPED, model_width=512, feed_forward_width=2048, loop_count=3)
    folder = exported(spec, "cuda", precision)
    journal()
    lowering.Session(folder, "cuda")
    uploaded = sum(int(entry[2]) for entry in journal() if entry[:2] == ["copy", "host->device"])
    assert 0.9 < uploaded / (folder / "model.onnx.data").stat().st_size < 1.05


@on_the_dry_gpu
def test_a_cache_grows_and_drops_rows_on_the_device_and_is_freed():
    def seen(buffer):  # the dry GPU's memory is the host's
        pointer = ctypes.cast(buffer.address, ctypes.POINTER(ctypes.c_uint16))
        return np.ctypeslib.as_array(pointer, buffer.shape)

    gc.collect()
    journal()
    old = DeviceBuffer.zeros((3, 2, 0, 8), "tensor(bfloat16)").resized(5)
    values = seen(old)[...] = np.random.default_rng(0).integers(1, 999, old.shape)
    new = old.resized(9).rows([2, 0])
    np.testing.assert_array_equal(
        seen(new), np.pad(values, [(0, 0), (0, 0), (0, 4), (0, 0)])[[2, 0]]
    )
    del old, new
    entries = journal()
    assert {entry[1] for entry in entries if entry[0] == "copy"} == {"device->device"}
    allocated, freed = (sorted(e[1] for e in entries if e[0] == k) for k in ("allocate", "free"))
    assert allocated == freed


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
def test_the_example_captures_a_step_and_replays_it(
    talker, precision, tmp_path, monkeypatch, capsys
):
    folder = lowering.export(talker(LOOPED), tmp_path / "out", "cuda", precision)
    monkeypatch.setattr(sys, "argv", ["", str(folder), "A prompt longer than the window"])
    if dry_gpu.PRESENT:
        journal()
    runpy.run_path(str(EXAMPLE))
    if dry_gpu.PRESENT:
        kinds = [entry[0] for entry in journal()]
        captured = kinds[kinds.index("begin_capture") + 1 : kinds.index("end_capture")]
        assert {"launch"} <= set(captured) <= {"launch", "product", "memset"}
        assert (kinds.count("begin_capture"), kinds.count("graph_launch")) == (1, 19)
    elif precision == "fp32":  # at 16 bits another split of the keys may change a close call
        wanted = lowering.Session(folder, "cuda").generate(sys.argv[2], 20)
        assert capsys.readouterr().out == wanted + "\n"


def test_a_batch_of_texts_grows_its_caches_and_drops_a_row_to_fill_the_context(talker, tmp_path):
    spec = dataclasses.replace(LOOPED, maximum_context=300, vocabulary_size=95)
    folder = lowering.export(talker(spec), tmp_path / "out", "cuda", "fp16")
    texts = lowering.Session(folder, "cuda").generate(["a" * 100, "b"], 400)
    assert list(map(len, texts)) == [200, 299]


@pytest.mark.parametrize(("target", "kernels"), [("cpu", True), ("ort", True), ("cuda", False)])
def test_what_would_run_partly_on_the_cpu_is_refused(exported, target, kernels):
    with pytest.raises(lowering.LoweringError, match="an export for the target 'cuda'"):
        lowering.Session(exported(LOOPED, target), "cuda", kernels=kernels)


@on_a_gpu
@pytest.mark.parametrize(("precision", "most"), [("bf16", 5e-3), ("fp16", 1e-4), ("int8", 2e-3)])
def test_on_a_gpu_a_narrow_export_is_near_mlx_lm_in_prompts_and_steps(exported, precision, most):
    ids, logits = (rows[0] for rows in expected("loop-small"))
    sequence = lowering.Session(
        exported(PARITY / "loop-small", "cuda", precision), "cuda"
    ).sequence()
    got = [sequence.feed(ids[:30]), *(sequence.feed([token]) for token in ids[30:])]
    assert mean_kl(logits[29:], np.array(got)) < most


@on_a_gpu
@pytest.mark.parametrize("precision", ["keep", "int8", "int4"])
def test_on_a_gpu_a_real_model_verifies(exported, smol, precision):
    assert verify(exported(smol, "cuda", precision), smol, provider="cuda").passed
