"""LoopCoder-V2's step in one pass, against the same graph without that pass."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from models import DENSE
from readers.families.zoo import tiny
from readers.running import largest_error

import lowering
from lowering.readers.families.loopcoder_v2 import LoopCoderV2Spec
from lowering.runtime.sequence import next_logits
from lowering.targets import cpu

SPEC = LoopCoderV2Spec(
    **vars(DENSE)
    | {"architecture": "iquestpltcoder", "loop_count": 2, "loop_window": 65, "head_width": 32},
    loop_result_multiplier=0.5,
)
IDS = np.random.default_rng(0).integers(97, size=700)


def two_passes(spec, folder, precision):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "join_loops", cpu.fuse_loop_gate)  # which finds nothing more to do
        return lowering.export(spec, folder, precision=precision, random_weights=0)


def mixed_runs(folder):
    """Prompts, steps of several sequences, steps beside a chunk, and a rewind."""
    session = lowering.Session(folder, threads=1)
    a, b, c = (session.sequence() for _ in range(3))
    yield from (a.feed(IDS[:125]), b.feed(IDS[:639]), c.feed(IDS[:1]))
    for token in IDS[:5]:
        yield from next_logits([a, b, c], 3 * [[token]])
    yield from next_logits([a, b], [IDS[:1], IDS[:4]])
    a.rewind(len(a) - 3)
    yield from (*a.score(IDS[:3]), a.fork().feed(IDS[:1]))


def test_steps_have_the_bits_of_a_short_run_with_a_cache_of_bytes(exported):
    session = lowering.Session(exported(SPEC, "cpu", "int4"), threads=1)
    assert any(cache.rounded for cache in session.interface.caches)
    (sequence := session.sequence()).feed(IDS[:124])
    together = sequence.fork().score(IDS[:9])
    np.testing.assert_array_equal([sequence.feed([token]) for token in IDS[:9]], together)


def test_one_pass_gives_the_bits_of_two(exported, tmp_path):
    one, two = exported(SPEC, "cpu", "bf16"), two_passes(SPEC, tmp_path / "two", "bf16")
    np.testing.assert_array_equal(list(mixed_runs(one)), list(mixed_runs(two)))


@pytest.mark.parametrize("loops", [2, 3])
def test_a_step_takes_its_rows_through_each_matrix_once(exported, tmp_path, loops):
    folder = exported(replace(SPEC, loop_count=loops), "cpu", "bf16")
    session, options = lowering.Session(folder), lowering.session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    inference = onnxruntime.InferenceSession(folder / "model.onnx", options)
    session.engine = replace(session.engine, inference=inference)
    session.sequence().feed([1])
    with open(inference.end_profiling()) as file:  # noqa: PTH123
        nodes = [event["args"] for event in json.load(file) if "op_name" in event["args"]]
    rows = Counter(
        (node["op_name"], node["input_type_shape"][0]["float"][1])
        for node in nodes
        if node["op_name"] in ("PanelGateUp", "PanelQueryKeyValue", "PanelResidual")
    )
    assert {key: count for key, count in rows.items() if key[1]}.keys() == {
        (name, loops) for name in ("PanelGateUp", "PanelQueryKeyValue", "PanelResidual")
    }


@pytest.mark.parametrize(
    "changes",
    [{"plt_num_loops": 3}, {"plt_gate_use_hidden_states": False, "plt_normalize_per_loop": False}],
)
def test_other_settings_give_the_logits_of_the_plain_reference(exported, changes):
    folder, expected, _ = tiny("iquestpltcoder", **changes)
    assert largest_error(lowering.Session(exported(folder)), expected) < 1e-3
