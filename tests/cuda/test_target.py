"""The `cuda` target, as far as it shows without the CUDA provider. test_parity.py runs it too."""

import collections
import dataclasses
import itertools
import json
import shutil
from types import SimpleNamespace

import emulation
import numpy as np
import onnx_ir as ir
import onnxruntime
import psutil
import pytest
from models import DENSE, HAS_CUDA, LOOPED, PARITY, drawn, expected, save_checkpoint
from one_op import damaged, one_op_session, output_types, value_of

import lowering
from lowering.exporting import genai
from lowering.ops.catalog import OPS
from lowering.ops.library import library_path
from lowering.runtime import cuda
from lowering.tools.benchmarks.accuracy import mean_kl
from lowering.weights.lazy import BFLOAT16, FLOAT16

LOOP_SMALL = PARITY / "loop-small"
both_ways = pytest.mark.parametrize("opener", [lowering.Session, emulation.session])


def op_counts(folder):
    return collections.Counter(node.op_type for node in ir.load(folder / "model.onnx").graph)


@pytest.mark.parametrize(
    ("precision", "product"), [("bf16", "FusedMatMul"), ("int4", "MatMulNBits")]
)
def test_each_later_loop_s_block_has_one_attention_node(exported, precision, product):
    counts = op_counts(exported(dataclasses.replace(LOOPED, loop_count=3), "cuda", precision))
    assert (counts["GroupQueryAttention"], counts["LoopAttention"]) == (2, 4)
    assert counts[product] == 3 * 2 * 7 + 1
    assert not counts.keys() & {"LoopGate", "GatedResidual", "Attention", "CachedAttention"}


@pytest.mark.parametrize(
    ("stored", "precision", "computed"),
    [
        ([BFLOAT16], "keep", "bfloat16"),
        ([FLOAT16], "keep", "float16"),
        ([BFLOAT16, FLOAT16], "keep", "float32"),
        ([BFLOAT16], "fp32", "float32"),
        ([BFLOAT16], "int8", "float16"),
    ],
)
def test_it_computes_in_a_type_that_holds_its_weights(tmp_path, stored, precision, computed):
    weights = drawn(LOOPED, dtype=stored[0])
    weights["language_model_head.weight"] = weights["language_model_head.weight"].astype(stored[-1])
    source = save_checkpoint(tmp_path / "in", LOOPED, weights)
    folder = lowering.export(source, tmp_path / "out", "cuda", precision)
    graph = ir.load(folder / "model.onnx").graph
    assert json.loads((folder / "lowering.json").read_text())["activations"] == computed
    assert {cache.dtype.numpy().name for cache in graph.outputs[1:]} == {computed}
    assert graph.outputs[0].dtype == ir.DataType.FLOAT


def test_a_bfloat16_graph_is_the_float16_one_in_another_type(exported):
    """The CPU provider runs only the second."""

    def text(precision):
        graph = ir.load(exported(LOOP_SMALL, "cuda", precision) / "model.onnx").graph
        return "\n".join(map(str, graph))

    assert "BFLOAT16" in text("bf16")
    assert text("bf16").replace("BFLOAT16", "FLOAT16").replace("to=16", "to=10") == text("fp16")
    with pytest.raises(lowering.LoweringError, match=r"bfloat16.*fp16 or fp32"):
        lowering.Session(exported(LOOP_SMALL, "cuda", "bf16"))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_real_model_in_float16_stays_near_its_float32_self(exported, smol, precision):
    exact = lowering.Session(exported(smol, "cpu"))
    ids = [exact.tokenizer.encode("def mean(values):\n    return sum(values) / len(values)\n" * 3)]
    narrow = lowering.Session(exported(smol, "cuda", precision))
    assert mean_kl(exact.logits(ids), narrow.logits(ids)) < {"fp16": 1e-4, "int8": 4e-3}[precision]


def test_a_plain_session_with_the_cpu_library_runs_it_in_float32(exported):
    session = lowering.Session(exported(LOOP_SMALL, "cuda"))
    model = session.engine.folder / "model.onnx"
    inference = onnxruntime.InferenceSession(model, lowering.session_options())
    session.engine = dataclasses.replace(session.engine, inference=inference)
    ids, logits = expected("loop-small")
    np.testing.assert_allclose(session.logits(ids), logits, atol=1e-3)


def test_on_the_cpu_one_that_cannot_fit_is_refused(exported, monkeypatch):
    folder = exported(LOOP_SMALL, "cuda", "fp16")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(lowering.LoweringError, match="made for the provider 'cuda'"):
        lowering.Session(folder)


def run_chunks(session, *chunks):
    """Each chunk is ids, positions and a mask, for one row. Returns the last one's logits."""
    inference = session.engine.inference
    pasts = [given for given in inference.get_inputs() if given.name.startswith("past")]
    caches = [np.zeros((1, past.shape[1], 64, past.shape[3]), np.float32) for past in pasts]
    for chunk in chunks:
        inputs = zip(("input_ids", "position_ids", "attention_mask"), chunk, strict=True)
        feeds = {name: np.int64([row]) for name, row in inputs}
        feeds |= {past.name: cache for past, cache in zip(pasts, caches, strict=True)}
        logits, *caches = inference.run(None, feeds)
    return logits[0, 0]


@both_ways
def test_the_mask_may_keep_the_cache_s_width_as_a_replayed_graph_needs(exported, opener):
    ids, logits = (rows[0] for rows in expected("loop-small"))
    ends = [0, 20, 21, 22]
    chunks = [
        (ids[start:end], range(start, end), np.arange(64) < end)
        for start, end in itertools.pairwise(ends)
    ]
    got = run_chunks(opener(exported(LOOP_SMALL, "cuda")), *chunks)
    np.testing.assert_allclose(got, logits[21], atol=1e-3)


@both_ways
@pytest.mark.parametrize("source", [LOOP_SMALL, DENSE])
def test_padding_after_the_first_run_gives_nan_then_and_later(exported, opener, source):
    session = opener(exported(source, "cuda", "fp32"))
    first = [1, 2, 3], [0, 1, 2], [1, 1, 1]
    padded = [4, 0], [3, 3], [1, 1, 1, 1, 0]
    later = [5], [4], [1, 1, 1, 1, 0, 1]
    assert np.isfinite(run_chunks(session, first)).all()
    assert np.isnan(run_chunks(session, first, padded)).all()
    assert np.isnan(run_chunks(session, first, padded, later)).all()


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if "cuda" in op.kernels])
def test_a_node_refuses_shapes_that_do_not_fit_and_never_crashes(name):
    op, errors = OPS[name], []
    for seed in range(30):
        case = op.sample(np.random.default_rng(seed))
        dtypes = [t.dtype for t in output_types(op, case)]
        broken = damaged(case, np.random.default_rng(seed))
        session = one_op_session(op, broken, True, dtypes, emulation.session_options())
        try:
            session.run_with_ort_values(
                None, {f"in{i}": value_of(x) for i, x in enumerate(broken.inputs)}
            )
        except Exception as error:
            errors.append(str(error))
    assert len(errors) > 30 / 4
    assert all("expected" in error and "shapes are" in error for error in errors)


@pytest.mark.parametrize(("spec", "precision"), [(LOOPED, "bf16"), (DENSE, "fp32")])
def test_a_head_too_wide_for_our_attention_is_refused(tmp_path, spec, precision):
    wide = dataclasses.replace(spec, head_width=136)
    with pytest.raises(lowering.LoweringError, match=r"head width \(136\) is over 128"):
        lowering.export(wide, tmp_path / "out", "cuda", precision, random_weights=0)
    assert not (tmp_path / "out").exists()


def test_genai_is_told_the_provider_and_that_only_later_loops_have_rings(exported):
    folder = exported(LOOPED, "cuda")
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    assert list(decoder["session_options"]["provider_options"][0]) == ["cuda"]
    assert decoder["sliding_window"]["layers"] == [2, 3]


def test_made_without_nvcc_it_names_the_library_so_that_genai_cannot_go_without(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(genai, "library_path", lambda provider: None)
    folder = lowering.export(LOOPED, tmp_path / "out", "cuda", random_weights=0)
    options = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"][
        "session_options"
    ]
    assert options["custom_ops_library"] == "liblowering_cuda.so"
    assert not (folder / "liblowering_cuda.so").exists()
    with pytest.raises(lowering.LoweringError, match="without nvcc"):
        genai.refresh_library(folder)


@pytest.mark.parametrize("spec", [DENSE, LOOPED])
def test_a_key_bias_in_the_hundreds_costs_float16_no_more_than_a_small_one(tmp_path, spec):
    def error(bias):
        biased = dataclasses.replace(spec, query_key_value_bias=True, rope_theta=1e9)
        weights = drawn(biased, dtype=BFLOAT16)
        weights["blocks.0.attention.key.bias"][[7, 15]] = bias
        weights["blocks.0.attention.query.bias"][[7, 15]] = 10
        source = save_checkpoint(tmp_path / str(bias), biased, weights)
        exact, narrow = (
            lowering.Session(lowering.export(source, tmp_path / f"{bias}-{t}", t, p)).logits(
                [range(20)]
            )
            for t, p in (("cpu", "fp32"), ("cuda", "fp16"))
        )
        return np.abs(narrow - exact).max()

    assert error(300) < 2 * error(1)


@pytest.mark.skipif(HAS_CUDA, reason="CUDA is here")
def test_without_cuda_asking_for_it_is_an_error_that_says_what_to_install(exported, monkeypatch):
    def refusal():
        with pytest.raises(lowering.LoweringError, match="'cuda' is not available") as caught:
            lowering.Session(exported(LOOPED, "cuda"), provider="cuda")
        return str(caught.value)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert 'pip install "onnxruntime-gpu[cuda,cudnn]"' in refusal()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(cuda, "library_path", lambda provider: None)
    assert "install the CUDA toolkit" in refusal()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_with_nvcc_the_library_is_built_and_loads_without_a_driver():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library_path("cuda")))
    content = library_path("cuda").read_bytes()
    assert b"-arch sm_80" in content
    assert b"-arch sm_90" in content
