"""That trimming is exact is tested in tests/runtime/test_sequence.py. Here, that it trims."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from models import DENSE, LOOPED, WINDOWED

import lowering
from lowering.ops.catalog import OPS
from lowering.ops.standard import type_of
from lowering.ops.traits import EVERY_TOKEN, PER_TOKEN
from lowering.readers.families.gemma4 import Gemma4Spec
from lowering.targets import TARGETS
from lowering.targets.pipeline import stages


def rows_of_each_block(folder, tokens, **counts):
    model = onnx.load(folder / "model.onnx")
    names = [v.name for v in model.graph.value_info if v.name.startswith("loops.")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString(), lowering.session_options())
    ones = np.ones((1, tokens), np.int64)
    inputs = {i.name: np.zeros((1, 2, tokens, 16), np.float32) for i in session.get_inputs()}
    inputs |= {"input_ids": ones, "attention_mask": ones, "position_ids": ones}
    inputs |= {name: np.array(count) for name, count in counts.items()}
    return [output.shape[1] for output in session.run(names, inputs)]


# A ring's block needs window - 1 more positions than the next, and the last one 16 for rewinding.
@pytest.mark.parametrize(
    ("spec", "counts", "rows"),
    [
        (DENSE, {}, [200, 200, 1]),
        (DENSE, {"logit_count": 5}, [200, 200, 5]),
        (DENSE, {"logit_count": 999}, [200, 200, 200]),
        (WINDOWED, {}, [25, 21, 1]),
        (LOOPED, {}, [200, 200, 35, 29, 23, 1]),
        (LOOPED, {"tokens_to_follow": 25}, [200, 200, 10, 4, 0, 0]),
        (LOOPED, {"tokens_to_follow": 500}, [200, 200, 0, 0, 0, 0]),
    ],
)
def test_each_block_computes_only_the_positions_that_something_needs(exported, spec, counts, rows):
    folder = exported(dataclasses.replace(spec, block_count=3))
    assert rows_of_each_block(folder, 200, **counts) == rows


# onnxruntime's attention takes every position, so only a later loop, on our own, is trimmed.
@pytest.mark.parametrize(
    ("spec", "counts", "rows"),
    [
        (WINDOWED, {}, [200, 200, 1]),
        (LOOPED, {}, [200, 200, 35, 29, 23, 1]),
        (LOOPED, {"tokens_to_follow": 500}, [200, 200, 0, 0, 0, 0]),
    ],
)
def test_the_cuda_target_trims_later_loops_as_far(exported, spec, counts, rows):
    folder = exported(dataclasses.replace(spec, block_count=3), "cuda", "fp32")
    assert rows_of_each_block(folder, 200, **counts) == rows


@pytest.mark.parametrize(("reach", "trimmed"), [(PER_TOKEN, True), (EVERY_TOKEN, False)])
def test_an_op_gets_the_positions_that_its_record_asks_for(monkeypatch, reach, trimmed):
    monkeypatch.setitem(OPS, "SwiGLU", dataclasses.replace(OPS["SwiGLU"], reach=reach))
    model = lowering.build(DENSE)
    list(stages(model, TARGETS["cpu"], "keep"))
    *_, last = (node for node in model.graph if node.op_type == "SwiGLU")
    assert (type_of(last.inputs[0]).shape[1] != "tokens") == trimmed


def test_blocks_that_write_no_cache_skip_all_but_the_scored_positions(exported):
    sizes = {name: value for name, value in vars(WINDOWED).items() if "loop" not in name}
    sizes |= {"architecture": "gemma4", "block_count": 4, "windowed_blocks": (0, 2)}
    folder = exported(Gemma4Spec(**sizes, borrowing_block_count=2))
    assert rows_of_each_block(folder, 200) == [200, 1, 1, 1]

    ids = np.random.default_rng(0).integers(97, size=600)  # longer than a chunk, and than a ring
    plain = lowering.Session(exported(Gemma4Spec(**sizes, borrowing_block_count=2), "onnx"))
    np.testing.assert_allclose(
        lowering.Session(folder).logits([ids]), plain.logits([ids]), atol=1e-3
    )
