import pytest
from rich.filesize import decimal

from lowering.tools.viewer.architecture import architecture
from lowering.tools.viewer.geometry import lay_out
from lowering.tools.viewer.viewed_model import open_viewed_model

DENSE = {"model_type": "qwen2", "loop_num": 1, "loop_window_size": None}


def figure_of(source, **options):
    return architecture(open_viewed_model(source, **options))[0]


def links(figure, kind):
    named = [(box.title, box.frame) for box in figure.boxes]
    return {(named[link.tail], named[link.head]) for link in figure.links if link.kind == kind}


def test_identical_blocks_fold_into_one_frame_for_each_loop(config):
    frames = figure_of(config(num_hidden_layers=7)).frames
    assert [(frame.title, frame.detail[2:]) for frame in frames] == [
        ("Loop 1", "7 blocks"),
        ("Loop 2", "7 blocks"),
    ]


def test_blocks_with_another_window_are_not_folded_with_the_rest(config):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"] * 2
    windows = {"use_sliding_window": True, "sliding_window": 4, "layer_types": kinds}
    figure = figure_of(config(**DENSE, **windows, num_hidden_layers=6))
    titles = [frame.title.replace("\N{EN DASH}", "-") for frame in figure.frames]
    assert titles == ["Blocks 0, 3", "Blocks 1-2, 4-5"]
    reaches = {box.frame: box.detail for box in figure.boxes if box.kind == "attention"}
    assert reaches == {0: "whole context", 1: "window of 4"}


def test_only_the_global_branch_of_loop_2_reads_the_cache_of_loop_1(config):
    cache = ("Loop 1's cache", None)
    assert links(figure_of(config()), "cache") == {
        (("Query, key, value", 0), cache),
        (cache, ("Attention", 0)),
        (cache, ("Global attention", 1)),
    }


def test_both_loops_read_the_same_weights(config):
    parts = "Query, key, value", "Output projection", "Feed-forward"
    expected = {(("Shared weights", None), (part, loop)) for part in parts for loop in (0, 1)}
    assert links(figure_of(config()), "weight") == expected


@pytest.mark.parametrize(("precision", "value_bytes"), [("keep", 2), ("fp32", 4)])
def test_shared_weights_are_counted_once_at_the_chosen_precision(config, precision, value_bytes):
    feed_forward = 3 * (3 * 96 * 64 * value_bytes + 64 * 4)
    weights = [b for b in figure_of(config(), precision=precision).boxes if b.kind == "weight"]
    assert weights[-1].detail.startswith(decimal(feed_forward))


def test_a_dense_model_has_no_loop_in_its_picture(config):
    figure = figure_of(config(**DENSE, tie_word_embeddings=True))
    assert [box.title for box in figure.boxes if box.kind != "weight"] == [
        *("Embedding", "Query, key, value", "Attention", "Output projection", "Feed-forward"),
        "Head",
    ]


@pytest.mark.parametrize("loop_count", [2, 4])
def test_the_loops_stand_side_by_side_around_what_they_share(config, loop_count):
    figure = figure_of(config(loop_num=loop_count))
    layout = lay_out(figure)
    first, later = layout.frames
    assert first.y == pytest.approx(later.y, abs=1)
    assert len(figure.between) == 4
    for index in figure.between:
        assert first.x + first.width < layout.boxes[index].x < later.x


def test_a_norm_between_loops_stands_outside_the_repeated_blocks(config):
    nanbeige = DENSE | {"model_type": "nanbeige", "num_loops": 2}
    flow, norm = links(figure_of(config(**nanbeige)), "flow"), ("RMSNorm", None)
    assert {link for link in flow if norm in link} == {
        (("Hidden state", None), norm),
        (norm, ("Query, key, value", 1)),
    }
