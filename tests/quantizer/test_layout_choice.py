import math

import pytest
from small_decoder import arrays_of, model_of, small_spec

import lowering
from lowering.passes.weights.encode_weights import matrices
from lowering.quantizer.layout_choice import choose_layout, choose_rotated_layout
from lowering.weights.layouts import Layout

GATE = "blocks.0.feed_forward.gate.weight"


def layouts(model, bits, choose=choose_layout):
    return {matrix.name: choose(matrix, bits) for matrix in matrices(model.graph)}


def rotated_layouts(bits, **changes):
    return layouts(lowering.build(small_spec(**changes)), bits, choose_rotated_layout)


def test_int4_spends_its_spare_bytes_on_the_head_and_never_on_gate_and_up():
    chosen = rotated_layouts(4)
    assert chosen["language_model_head.weight"].bits == 6
    assert chosen[GATE].bits == chosen["blocks.0.feed_forward.up.weight"].bits == 4
    assert {layout.bits for layout in rotated_layouts(8).values()} == {8}


def test_a_tied_embedding_is_stored_as_a_head():
    tied = rotated_layouts(4, tied_embeddings=True)["token_embedding.weight"]
    assert tied == rotated_layouts(4)["language_model_head.weight"]


@pytest.mark.parametrize(
    ("width", "span"), [(768, 256), (576, 192), (640, 128), (320, 64), (96, 32), (100, None)]
)
def test_a_matrix_gets_the_longest_span_that_divides_its_width(width, span):
    layout = rotated_layouts(8, feed_forward_width=width)["blocks.0.feed_forward.down.weight"]
    assert (layout and layout.span) == span


@pytest.mark.parametrize(
    ("bits", "expected"), [(4, {Layout(4), Layout(8)}), (8, {Layout(8)})], ids=["int4", "int8"]
)
def test_other_runtimes_get_only_the_plain_layouts(bits, expected):
    model = lowering.build(small_spec(model_width=256))
    assert set(layouts(model, bits).values()) == expected


@pytest.mark.parametrize(
    ("width", "heads", "hidden", "vocabulary", "tied", "head_bits"),
    [(960, (15, 5), 2560, 6144, True, 8.5), (5120, (40, 8), 27648, 3840, False, 6.5625)],
    ids=["SmolLM2-360M", "IQuest-40B"],
)
def test_int4_is_within_two_percent_of_q4_0(width, heads, hidden, vocabulary, tied, head_bits):
    """Four blocks, with the vocabulary cut in proportion. llama.cpp widens only the head."""
    spec = small_spec(
        model_width=width,
        query_head_count=heads[0],
        key_value_head_count=heads[1],
        feed_forward_width=hidden,
        vocabulary_size=vocabulary,
        tied_embeddings=tied,
        block_count=4,
    )
    chosen, shapes = (
        layouts(lowering.build(spec), 4, choose_rotated_layout),
        spec.decoder().weight_shapes(),
    )
    counts = {name: math.prod(shapes[name]) for name in chosen}
    ours = sum(counts[name] * layout.span_bytes / layout.span for name, layout in chosen.items())
    theirs = (4.5 * sum(counts.values()) + (head_bits - 4.5) * vocabulary * width) / 8
    assert ours < 1.02 * theirs


@pytest.mark.parametrize(
    ("column", "norm", "bits", "expected"),
    [
        (1, 1000, 4, Layout(4)),
        (1e-3, 1, 4, Layout(4)),
        (0, 1, 4, Layout(4)),
        (30, 1, 4, Layout(8)),
        (1 / 30, 30, 4, Layout(8)),
        (30, 1, 8, Layout(8)),
        (1000, 1e-3, 4, None),
        (1e-3, 1000, 8, None),
    ],
)
def test_a_column_far_from_its_neighbours_widens_its_matrix(column, norm, bits, expected):
    spec = small_spec()
    arrays = arrays_of(spec)
    arrays[GATE][:, 7] *= column
    arrays["blocks.0.feed_forward_norm.scale"][7] *= norm
    assert layouts(model_of(spec, arrays), bits)[GATE] == expected


@pytest.mark.parametrize(("factor", "expected"), [(0, Layout(8)), (1e-6, None)])
def test_float16_scales_hold_a_matrix_of_zeros_but_not_a_tiny_one(factor, expected):
    spec = small_spec()
    arrays = arrays_of(spec)
    arrays[GATE] *= factor
    assert layouts(model_of(spec, arrays), 8)[GATE] == expected
