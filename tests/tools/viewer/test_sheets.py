import html

import pygraphviz
import pytest

import lowering
from lowering.tools.viewer.graph_files import dot
from lowering.tools.viewer.sheets import sheets
from lowering.tools.viewer.snapshot import Place
from lowering.tools.viewer.svg import embedded_svg
from lowering.tools.viewer.viewed_model import open_viewed_model


@pytest.fixture(params=["source", "export"])
def figures(request, config, tmp_path):
    """Each sheet of a looped model's last step, for the target `cuda`."""
    if request.param == "source":
        viewed = open_viewed_model(config(), "cuda")
    else:
        folder = lowering.export(config(), tmp_path / "export", "cuda", random_weights=0)
        viewed = open_viewed_model(str(folder))
    return {place: figure for place, (figure, _) in sheets(viewed.steps[-1], viewed.decoder)}


def feeding(figure, box, kind):
    links = (link for link in figure.links if link.kind == kind)
    return [figure.boxes[link.tail] for link in links if figure.boxes[link.head] is box]


def test_loop_attention_shows_its_four_parts_and_reads_the_cache_of_loop_1(figures):
    figure = figures[Place(1, 1)]
    (fused,) = (box for box in figure.boxes if box.title == "LoopAttention")
    parts = dict(line.split(": ") for line in fused.lines)
    assert list(parts) == ["global attention", "local attention", "gate", "blend"]
    assert parts["local attention"] == "window of 8"
    caches = {(box.kind, box.frame) for box in feeding(figure, fused, "cache")}
    assert caches == {("attention", 0), ("cache", 1)}
    drawn = pygraphviz.AGraph(dot(figure, [])).draw(format="svg", prog="dot").decode()
    for text in (embedded_svg(figure), html.unescape(drawn)):
        assert all(line in text for line in fused.lines)


@pytest.mark.parametrize("block", [1, 2])
def test_a_norm_reads_its_scale_through_a_cast_even_from_another_block(figures, block):
    figure = figures[Place(1, block)]
    norms = [box for box in figure.boxes if "Norm" in box.title]
    assert len(norms) == 4
    for norm in norms:
        (cast,) = feeding(figure, norm, "weight")
        (scale,) = feeding(figure, cast, "weight")
        assert (cast.detail, scale.title[-6:]) == ("to bfloat16", ".scale")
        assert scale.frame == cast.frame
        if scale.title == "feed_forward_norm.scale":
            assert cast.frame is None


def test_the_embeddings_output_is_drawn_once(figures):
    assert [box.title for box in figures[None].boxes].count("token_embedding.output") == 1
