"""Each CUDA kernel against its op's body: emulated, and on a GPU where torch finds one."""

import os

import emulation
import gpu
import numpy as np
import pytest
import torch
from cuda_kernels import FLOAT_TYPES, Kernels, arrays
from one_op import run_op

from lowering.ops.cache.loop_attention import LOOP_ATTENTION
from lowering.ops.catalog import OPS
from lowering.ops.library import library_path
from lowering.ops.model.loop import GATED_RESIDUAL, LOOP_GATE
from lowering.ops.record import Case
from lowering.ops.samples import normal

ONLY_FLOAT32 = {"PlaceTokens", "BlockEmbedding", "FloatGroupAttention"}
INSTANCES = [
    pytest.param(op, dtype, id=f"{name}-{dtype}")
    for name, op in OPS.items()
    for dtype in FLOAT_TYPES[: 1 if name in ONLY_FLOAT32 else None]
    if "cuda" in op.kernels
]
every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


@pytest.fixture(params=["emulated", "gpu"])
def kernels(request):
    if request.param == "emulated":
        return Kernels(emulation.library(), "cpu")
    if not gpu.found(torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    return Kernels(os.environ.get("LOWERING_CUDA_LIBRARY") or library_path("cuda"), "cuda")


def body(op, inputs, attributes):
    return run_op(op, Case(inputs, attributes), kernels=False)


def assert_matches_body(op, inputs, attributes, outputs):
    """The body runs in float32. A 16-bit kernel may round its result, and attention's weights."""
    rounding = torch.finfo(outputs[0].dtype).eps / 2 if outputs[0].is_floating_point() else 0
    (got, *others), (wanted, *wanted_others) = arrays(outputs), body(op, inputs, attributes)
    allowed = 2e-5 + (2e-5 + rounding) * np.abs(wanted)
    if op is LOOP_ATTENTION:
        magnitudes = [np.abs(x) if i in (2, 4, 7) else x for i, x in enumerate(inputs)]
        allowed += rounding * body(op, magnitudes, attributes)[0]
    assert got.shape == wanted.shape
    np.testing.assert_array_less(np.abs(got - wanted), allowed)
    for other, wanted in zip(others, wanted_others, strict=True):
        np.testing.assert_array_equal(other, wanted)


def check(kernels, op, case, dtype):
    tensors = kernels.tensors(case.inputs, dtype)
    inputs = arrays(tensors)
    assert_matches_body(op, inputs, case.attributes, kernels.run(op, tensors, case.attributes))


def attention_case(lengths, queries, window, slots, first_slots, heads=1, group=5, width=128):
    random, batch = np.random.default_rng(0), len(lengths)
    inputs = [
        2 * normal(random, batch, queries, heads * group * width),
        *normal(random, 2, batch, queries, heads * width),
        *normal(random, 2, batch, heads, slots, width),
        np.int32(lengths) - 1,
        *normal(random, 2, batch, heads, first_slots, width),
        normal(random, heads * group, width) / width**0.5,
        normal(random, heads * group),
    ]
    return Case(inputs, {"window": window})


@pytest.mark.parametrize(("op", "dtype"), INSTANCES)
def test_a_kernel_agrees_with_its_body(kernels, op, dtype, monkeypatch):
    for seed in range(25):
        monkeypatch.setenv("LOWERING_EMULATED_MULTIPROCESSORS", ("1", "7", "132")[seed % 3])
        check(kernels, op, op.sample(np.random.default_rng([seed, dtype.itemsize])), dtype)


@every_type
@pytest.mark.parametrize("aligned", [True, False])
def test_the_gate_and_the_blend_take_the_40b_shapes_at_any_address(kernels, dtype, aligned):
    random = np.random.default_rng(0)
    a, b = normal(random, 2, 2, 7, 40 * 128)
    for op, inputs in (
        (LOOP_GATE, [a, normal(random, 40, 128) / 8, normal(random, 40)]),
        (GATED_RESIDUAL, [a, b, random.random((2, 7, 40), np.float32)]),
    ):
        tensors = kernels.tensors(inputs, dtype)
        if not aligned:
            tensors[0] = tensors[0].new_empty(a.size + 1)[1:].view(a.shape).copy_(tensors[0])
        assert_matches_body(op, arrays(tensors), {}, kernels.run(op, tensors, {}))


@every_type
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(([600], 1, 64, 80, 768, 8), id="a 40B step"),
        pytest.param(([5000, 1, 65], 1, 64, 64, 5000), id="more tiles than parts"),
        pytest.param(([32768], 1, 64, 80, 32768, 1, 5, 64), id="a long context"),
        pytest.param(([3000], 1, 2500, 2516, 3072, 1, 2, 64), id="a ring in many parts"),
        pytest.param(([300, 40], 131, 64, 80, 300), id="a prompt longer than the ring"),
        pytest.param(([70], 1, 9, 9, 70, 1, 40, 32), id="a group of more than one fragment"),
    ],
)
def test_attention_at_the_edges_of_its_plan(kernels, dtype, shape, monkeypatch):
    monkeypatch.setenv("LOWERING_EMULATED_MULTIPROCESSORS", "132")
    check(kernels, LOOP_ATTENTION, attention_case(*shape), dtype)


@every_type
@pytest.mark.parametrize("scale", [0, 8])
def test_attention_takes_flat_scores_and_ones_past_the_range_of_exp(kernels, dtype, scale):
    case = attention_case([200], 3, 50, 66, 200, width=64)
    for queries_or_keys in (0, 1, 3, 6):  # whole numbers keep the scores exact
        case.inputs[queries_or_keys][...] = np.rint(case.inputs[queries_or_keys]) * scale
    case.inputs[8][...] /= 8
    check(kernels, LOOP_ATTENTION, case, dtype)


@every_type
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_reads_no_slot_that_is_out_of_reach(kernels, dtype, queries):
    case = attention_case([150], queries, 30, 46, 256)
    clean, spoiled = (kernels.tensors(case.inputs, dtype) for _ in range(2))
    reached = {token % 46 for token in range(150 - queries - 29, 150 - queries)}
    for ring, first in zip(spoiled[3:5], spoiled[6:8], strict=True):
        ring[:, :, sorted(set(range(46)) - reached)] = first[:, :, 150:] = torch.nan
    wanted, got = (kernels.loop_attention(*x, window=30)[0] for x in (clean, spoiled))
    assert torch.equal(got, wanted)


@every_type
@pytest.mark.parametrize("appended", [0, 9])
def test_attention_with_no_queries_still_appends(kernels, dtype, appended):
    case = attention_case([50], appended, 7, 8, 64)
    case.inputs[0] = case.inputs[0][:, :0]
    check(kernels, LOOP_ATTENTION, case, dtype)


@pytest.mark.parametrize("last", [-(2**31), -1, 2**31 - 1])
def test_no_length_takes_attention_outside_its_caches(kernels, last):
    tensors = kernels.tensors(attention_case([50], 20, 7, 8, 64).inputs, torch.float16)
    tensors[5].fill_(last)
    assert kernels.loop_attention(*tensors, window=7)[0].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (([50], 1, 9, 8, 64), "room for the context or the window"),
        (([50], 1, 8, 8, 64, 1, 1, 136), "up to 128"),
        (([50], 1, 8, 8, 64, 1, 1, 12), "multiple of 8"),
    ],
)
def test_attention_refuses_what_it_cannot_compute(kernels, shape, message):
    case = attention_case(*shape)
    with pytest.raises(RuntimeError, match=message):
        kernels.loop_attention(*kernels.tensors(case.inputs, torch.float16), **case.attributes)


def test_an_id_outside_the_vocabulary_is_embedded_as_nan(kernels):
    op = OPS["BlockEmbedding"]
    case = op.sample(np.random.default_rng(0))
    ids = np.array([[-1, 0, len(case.inputs[1])]])
    tensors = kernels.tensors([ids, *case.inputs[1:]], torch.float32)
    (rows,) = kernels.run(op, tensors, case.attributes)
    assert rows.isnan().all(dim=2).tolist() == [[True, False, True]]


@every_type
def test_one_step_is_replayed_as_the_rows_grow_and_the_ring_wraps(kernels, dtype):
    """A GPU replays a captured graph. The emulation launches again, with the same arguments."""
    tensors = kernels.tensors(attention_case([55, 2], 1, 5, 6, 192, 2).inputs, dtype)
    query, key, value, keys, values, last, _, _, weight, bias = tensors
    results = {}

    def step():
        results["attended"] = kernels.loop_attention(*tensors, window=5)[0]
        results["gate"] = kernels.loop_gate(query, weight, bias)
        results["blend"] = kernels.gated_residual(query, results["attended"], results["gate"])

    if kernels.device == "cuda":
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay

    torch.manual_seed(0)
    for _ in range(14):
        for new in (query, key, value):
            new.normal_()
        last += 1
        inputs = arrays(tensors)
        step()
        attended, gate, blend = results.values()
        assert_matches_body(LOOP_ATTENTION, inputs, {"window": 5}, [attended, keys, values])
        assert_matches_body(LOOP_GATE, arrays([query, weight, bias]), {}, [gate])
        assert_matches_body(GATED_RESIDUAL, arrays([query, attended, gate]), {}, [blend])
