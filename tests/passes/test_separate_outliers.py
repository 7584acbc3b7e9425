import dataclasses
import functools

import numpy as np
import pytest
from loud_channels import PLACES, SPEC, with_loud_channels
from models import RUNTIMES, drawn, reference_logits, save_checkpoint
from small_decoder import as_weight, model_of

import lowering
from lowering.exporting import exporter
from lowering.passes.caches.choose_cache_type import choose_cache_type
from lowering.passes.weights.encode_weights import Encoding, encode_weights, matrices
from lowering.quantizer.outliers import find_outliers
from lowering.quantizer.rows import quantize
from lowering.readers.loading import open_source, source_weights
from lowering.tools.verify.operations import Operations
from lowering.weights.layouts import Layout

IDS = np.random.default_rng(1).integers(97, size=40).tolist()
GATE, UP, DOWN = (f"blocks.1.feed_forward.{part}.weight" for part in ("gate", "up", "down"))


def found(spec, arrays):
    graph = model_of(spec, arrays).graph
    return {m.name: list(c) for m, c in find_outliers(graph, matrices(graph)).items()}


@pytest.mark.parametrize(
    ("gain", "column", "channels", "separated"),
    [
        (1, 1, [7], False),
        (30, 1, [7], False),
        (1, 1 / 30, [7], False),
        (8, 0.1, [7], False),
        (8, 0.1, [3, 7, 40, 100], True),
        (30, 0.1, [7], True),
        (-1000, 1, [7, 8, 40], True),
        (1, 0, [7], True),
        (1, 0, range(40), False),
    ],
)
def test_a_norm_channel_is_an_outlier_by_its_scale_and_column(gain, column, channels, separated):
    outliers = found(*with_loud_channels("feed-forward", gain, column, channels))
    assert outliers == ({GATE: channels, UP: channels} if separated else {})


@pytest.mark.parametrize("count", [1, 40])
def test_every_loud_row_is_found_among_many_weaker_columns(count):
    spec, arrays = with_loud_channels("down", 1000, 1 / 1000, range(count))
    arrays[DOWN][:, -33:] = 0 if count == 1 else arrays[DOWN][:, -33:]
    assert found(spec, arrays) == {DOWN: list(range(count))}


def test_a_loud_row_of_values_is_found_in_each_query_head_that_reads_it():
    spec = dataclasses.replace(SPEC, query_key_value_bias=True)
    arrays, output = drawn(spec), "blocks.0.attention.output.weight"
    arrays["blocks.0.attention.value.weight"][3] *= 1000
    arrays["blocks.0.attention.value.bias"][16 + 5] = 1000
    arrays[output][:, [3, 19, 35, 51, 5, 21, 37, 53]] *= 0.05
    assert found(spec, arrays) == {output: [3, 19, 37, 53]}


def test_a_loud_column_of_the_embedding_is_found_after_every_norm():
    arrays = drawn(SPEC)
    arrays["token_embedding.weight"][:, 7] *= 1000
    outliers = found(SPEC, arrays)
    assert list(outliers.values()) == [[7]] * (5 * SPEC.block_count + 1)


def test_a_trained_model_has_no_outliers(smol):
    opened, spec = open_source(smol)
    assert found(spec, source_weights(opened, spec)) == {}


def test_separate_columns_leave_the_cache_in_float16():
    model = model_of(*with_loud_channels("attention", 1000, 0))
    encode_weights(model, Encoding("int4"), {"float32", "quantized"}, rotated=True)
    assert "blocks.0.attention.key.weight.outliers" in model.graph.initializers
    assert choose_cache_type(model.graph).numpy() == np.float16


def true_logits(spec, weights):
    return reference_logits(spec.decoder(), Operations(weights), IDS)


def as_q4_0(weight):
    return quantize(weight, Layout(4), lambda: np.ones(weight.shape[1], np.float32), "")


@pytest.fixture(scope="module")
def logit_error(tmp_path_factory):
    """The precision `keep` stands for a source whose matrices are codes, as in a Q4_0 file."""

    @functools.cache
    def measure(runtime, precision, *model):
        spec, arrays = with_loud_channels(*model)
        weights = {name: as_weight(values) for name, values in arrays.items()}
        if precision == "keep":
            weights |= {name: as_q4_0(w) for name, w in weights.items() if len(w.shape) == 2}
            weights |= {name: as_weight(v) for name, v in arrays.items() if "loop_gate" in name}
        (target, open_folder), out = RUNTIMES[runtime], tmp_path_factory.mktemp("loud")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exporter, "source_weights", lambda *_: weights)
            lowering.export(spec, out, target, precision, random_weights=0)
        wanted = true_logits(spec, weights)
        return np.linalg.norm(open_folder(out).logits([IDS])[0] - wanted) / np.linalg.norm(wanted)

    return measure


@pytest.mark.parametrize("precision", ["int4", "int8", "keep"])
@pytest.mark.parametrize("runtime", ["cpu", "cpu-bodies", "ort", "onnx", "cuda-bodies"])
def test_the_other_channels_survive_on_every_target(runtime, precision, logit_error):
    ordinary = logit_error(runtime, precision, "feed-forward", 1, 1)
    loud = logit_error(runtime, precision, "feed-forward", 10_000, 0, (7, 9, 40))
    assert loud < 1.5 * ordinary + 1e-5


@pytest.mark.parametrize(("runtime", "precision"), [("cpu", "int4"), ("ort", "int8")])
@pytest.mark.parametrize("place", PLACES)
def test_the_other_channels_survive_wherever_one_is_loud(place, runtime, precision, logit_error):
    """A gain times a column of about 1 leaves the model as sensitive as an ordinary one."""
    ordinary = logit_error(runtime, precision, place, 1, 1)
    for gain, column in ((1000, 0), (40, 1 / 40)):
        assert logit_error(runtime, precision, place, gain, column) < 1.5 * ordinary


def test_guesses_give_the_bits_of_single_steps_beside_outliers(tmp_path):
    source = save_checkpoint(tmp_path / "source", *with_loud_channels("looped", 1000, 1, (7, 9)))
    session = lowering.Session(lowering.export(source, tmp_path / "out", "cpu", "int4"))
    together, singly = session.sequence(), session.sequence()
    np.testing.assert_array_equal(together.score(IDS[:17]), [singly.feed([i]) for i in IDS[:17]])
