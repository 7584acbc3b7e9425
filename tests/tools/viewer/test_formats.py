import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import onnx
import pygraphviz
import pytest

import lowering
from lowering.targets import TARGETS
from lowering.tools.viewer.formats import check_format, write_view
from lowering.tools.viewer.viewed_model import open_viewed_model

MARKUP = "</script><script>document.title=2</script>\\"


def written(source, out, block=None):
    write_view(open_viewed_model(str(source)), out, block)
    return out


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_names_stay_text_in_svg(hostile_config, tmp_path):
    svg = written(hostile_config, tmp_path / "view.svg").read_text()
    assert texts(svg)[0] == Path(hostile_config).name.replace("\x07", "\ufffd")
    assert MARKUP in "".join(texts(svg))
    assert not ElementTree.fromstring(svg).findall(".//{*}script")


def test_graphviz_reads_the_dot_file_and_shows_names_as_they_are(hostile_config, tmp_path):
    graph = pygraphviz.AGraph(written(hostile_config, tmp_path / "view.dot"))
    lines = texts(graph.draw(format="svg", prog="dot"))
    assert lines[0] == Path(hostile_config).name.replace("\x07", "\ufffd")
    assert any(MARKUP in line for line in lines)
    assert len(graph.subgraphs()) == 2


def test_names_stay_text_in_graphml(hostile_config, tmp_path):
    graph = nx.read_graphml(written(hostile_config, tmp_path / "view.graphml"))
    assert MARKUP in graph.graph["description"]


def test_graphml_has_every_node_and_edge_of_an_export(config, tmp_path):
    folder = lowering.export(config(), tmp_path / "export", random_weights=0)
    graph = nx.read_graphml(written(folder, tmp_path / "view.graphml"))
    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    makers = {output: node.name for node in nodes for output in node.output}
    expected = {(makers[name], n.name) for n in nodes for name in n.input if name in makers}
    assert {(tail, head) for tail, head in graph.edges() if "op" in graph.nodes[tail]} == expected
    readers = graph.successors("blocks.1.feed_forward.down.weight")
    assert [(graph.nodes[n]["loop"], graph.nodes[n]["block"]) for n in readers] == [(0, 1), (1, 1)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_block_of_any_export_is_drawn_with_the_ops_of_its_file(config, tmp_path, target):
    folder = lowering.export(config(), tmp_path / "export", target, "int4", random_weights=0)
    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    in_block = [n for n in nodes if ("block", "1") in [(p.key, p.value) for p in n.metadata_props]]
    shown = texts(written(folder, tmp_path / "block.svg", block=1).read_text())
    ops = {node.op_type for node in nodes}
    assert in_block
    assert sorted(text for text in shown if text in ops) == sorted(n.op_type for n in in_block)


def test_a_fused_node_is_drawn_with_each_of_its_weights(config, tmp_path):
    folder = lowering.export(config(), tmp_path / "export", "cpu", "int4", random_weights=0)
    graph = pygraphviz.AGraph(written(folder, tmp_path / "block.dot", block=1))
    fused = next(node for node in graph if "RotatedGateUp" in node.attr["label"])
    read = " ".join(node.attr["label"] for node in graph.predecessors(fused))
    names = {"feed_forward_norm.scale", "feed_forward.gate.weight", "feed_forward.up.weight"}
    assert names | {"feed_forward.gate.weight.balance"} == set(re.findall(r"feed_[\w.]+", read))


def test_an_export_whose_nodes_lost_their_blocks_is_still_drawn(config, tmp_path):
    folder = lowering.export(config(), tmp_path / "export", random_weights=0)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.graph.node[-1].op_type = "Novel"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert "Novel\\u003c/text>" in written(folder, tmp_path / "view.html").read_text()


def test_what_cannot_be_written_is_refused(config, tmp_path):
    with pytest.raises(lowering.LoweringError, match=r"view\.png: the name must end in"):
        check_format(tmp_path / "view.png", None)
    with pytest.raises(lowering.LoweringError, match="holds every block"):
        check_format(tmp_path / "view.html", 0)
    with pytest.raises(lowering.LoweringError, match=r"--block \(3\) is not from 0 to 2"):
        written(config(), tmp_path / "view.svg", block=3)
    with pytest.raises(lowering.LoweringError, match="No such file"):
        written(config(), tmp_path / "absent" / "view.svg")


def test_the_command_draws_a_faulty_config_and_then_exits_2(config, tmp_path):
    source, out = config(num_key_value_heads=3), tmp_path / "view.svg"
    command = [Path(sys.executable).with_name("lowering"), "view", source, "-o", out]
    result = subprocess.run(command, capture_output=True, text=True)
    fault = "num_attention_heads (4) is not a multiple of num_key_value_heads (3)"
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"Wrote {out}.\nerror: {source}: {fault}\n"
    assert "see the faults" in texts(out.read_text())
