import dataclasses
import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from models import DENSE, LOOPED, PARITY, drawn, expected, save_checkpoint

import lowering
from lowering.runtime import engine
from lowering.weights.lazy import BFLOAT16, FLOAT16

LOOP_SMALL = PARITY / "loop-small"


@pytest.fixture
def folder(exported, tmp_path):
    """A copy that may be damaged, in a place with an awkward name."""
    return shutil.copytree(exported(LOOP_SMALL), tmp_path / "déplacé ici")


def test_an_export_runs_after_it_is_moved(folder):
    ids, logits = expected("loop-small")
    np.testing.assert_allclose(lowering.Session(folder).logits(ids), logits, atol=1e-3)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "lowering.json"])
@pytest.mark.parametrize("damage", ["deleted", "cut"])
def test_a_missing_or_cut_file_is_named(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "cut":
        (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(lowering.LoweringError, match=name):
        lowering.Session(folder)


def test_an_export_of_a_later_format_is_refused(folder):
    (folder / "lowering.json").write_text(json.dumps({"format_version": 99, "files": {}}))
    with pytest.raises(lowering.LoweringError, match=r"format_version is 99.*upgrade"):
        lowering.Session(folder)


def test_a_library_in_the_folder_is_never_loaded(folder):
    (folder / "liblowering_cpu.so").write_text("not a library")
    assert lowering.Session(folder).engine.kernels


@pytest.mark.parametrize(
    ("options", "message"), [({"provider": "abacus"}, "'abacus'"), ({"threads": 0}, "threads")]
)
def test_options_that_cannot_be_met_are_refused(folder, options, message):
    with pytest.raises(lowering.LoweringError, match=message):
        lowering.Session(folder, **options)


def test_an_unknown_instruction_set_is_refused(folder, monkeypatch):
    monkeypatch.setenv("LOWERING_INSTRUCTION_SET", "mmx")
    with pytest.raises(lowering.LoweringError, match=r"LOWERING_INSTRUCTION_SET \(mmx\)"):
        lowering.Session(folder)


def test_without_the_library_the_user_is_told_and_the_logits_are_right(folder, monkeypatch):
    monkeypatch.setattr(engine, "instruction_sets", tuple)
    monkeypatch.setattr(engine, "library_path", lambda: None)
    with pytest.warns(RuntimeWarning, match="slower standard ops.*C\\+\\+ compiler"):
        session = lowering.Session(folder)
    ids, logits = expected("loop-small")
    np.testing.assert_allclose(session.logits(ids), logits, atol=1e-3)


def test_a_model_whose_bodies_cannot_fit_in_memory_is_refused(folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(lowering.LoweringError, match="without our kernels"):
        lowering.Session(folder, kernels=False)
    assert lowering.Session(folder).engine.kernels


def test_threads_share_a_session(opened):
    ids, logits = expected("loop-small")
    session = opened(LOOP_SMALL)

    def last_logits(length):
        sequence = session.sequence()
        sequence.feed(ids[length % 2, : length // 2])
        return [sequence.feed([token]) for token in ids[length % 2, length // 2 : length]][-1]

    lengths = range(4, 48, 3)
    with ThreadPoolExecutor(4) as pool:
        for length, got in zip(lengths, pool.map(last_logits, lengths), strict=True):
            np.testing.assert_allclose(got, logits[length % 2, length - 1], atol=1e-3)


@pytest.mark.parametrize("target", ["cpu", "ort"])
def test_memory_does_not_grow_over_thousands_of_requests(exported, target):
    session = lowering.Session(exported(LOOPED, target), threads=1)
    random = np.random.default_rng(0)

    def resident_after(requests):
        for _ in range(requests):
            sequence = session.sequence()
            sequence.feed(random.integers(97, size=random.integers(1, 40)))
            sequence.feed([1])
        gc.collect()
        return psutil.Process().memory_info().rss

    settled = resident_after(300)
    assert resident_after(2000) - settled < 2_000_000


def logits_at(precision, checkpoint, ids):
    out = lowering.export(checkpoint, checkpoint.parent / precision, precision=precision)
    return lowering.Session(out).logits(ids)


@pytest.mark.parametrize("tokens", [5, 60])
def test_float16_weights_give_right_logits_with_activations_past_float16(tmp_path, tokens):
    weights = drawn(DENSE, dtype=FLOAT16)
    weights["token_embedding.weight"][:, 3] = 800
    for name in ("gate", "up", "down"):
        weights[f"blocks.0.feed_forward.{name}.weight"] *= 200
    checkpoint, ids = save_checkpoint(tmp_path / "in", DENSE, weights), [range(tokens)]
    got, wanted = logits_at("keep", checkpoint, ids), logits_at("fp32", checkpoint, ids)
    np.testing.assert_allclose(got, wanted, atol=1e-2)


def test_values_past_a_float16_cache_are_an_error_with_a_way_out(tmp_path):
    weights = drawn(DENSE, dtype=BFLOAT16)
    weights["blocks.0.attention.value.weight"] *= 1e6
    checkpoint = save_checkpoint(tmp_path / "in", DENSE, weights)
    with pytest.raises(lowering.LoweringError, match="fp32"):
        logits_at("keep", checkpoint, [[1, 2, 3]])
    assert np.isfinite(logits_at("fp32", checkpoint, [[1, 2, 3]])).all()


def test_a_key_bias_in_the_hundreds_gives_right_logits(tmp_path):
    spec = dataclasses.replace(DENSE, query_key_value_bias=True, rope_theta=1e9)
    weights = drawn(spec, dtype=BFLOAT16)
    weights["blocks.0.attention.key.bias"][[7, 15]] = 300
    weights["blocks.0.attention.query.bias"][[7, 15]] = 10
    checkpoint, ids = save_checkpoint(tmp_path / "in", spec, weights), [range(20)]
    got, wanted = logits_at("keep", checkpoint, ids), logits_at("fp32", checkpoint, ids)
    np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_masked_ids_may_be_anything_and_a_ragged_mask_is_refused(exported):
    session = lowering.Session(exported(DENSE))
    np.testing.assert_array_equal(
        session.logits([[-100, 2]], [[0, 1]])[:, 1:], session.logits([[2]])
    )
    with pytest.raises(lowering.LoweringError, match="one length"):
        session.logits([[1, 2], [3, 4]], [[1, 1], [1]])
