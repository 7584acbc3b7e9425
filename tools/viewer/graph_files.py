"""Files for other graph tools: a figure as DOT, and the whole graph as GraphML."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx
import pygraphviz

from lowering.tools.viewer.cost import costs
from lowering.tools.viewer.figure import Figure
from lowering.tools.viewer.snapshot import Step, Tensor
from lowering.tools.viewer.structure import data_flow, weights_of
from lowering.tools.viewer.wording import printable

_COLOURS = {"weight": "darkgoldenrod", "cache": "deeppink3", "loop": "purple", "fault": "red"}


def dot(figure: Figure, captions: Sequence[str]) -> str:
    graph = pygraphviz.AGraph(directed=True, strict=False, newrank="true", labelloc="t")
    graph.graph_attr["label"] = _label(*captions)
    graph.node_attr.update(shape="box", style="rounded")
    for index, box in enumerate(figure.boxes):
        colour = _COLOURS.get(box.kind, "black")
        graph.add_node(index, label=_label(box.title, *box.lines), color=colour)
    for number, frame in enumerate(figure.frames):
        members = [index for index, box in enumerate(figure.boxes) if box.frame == number]
        graph.add_subgraph(members, f"cluster{number}", label=_label(frame.title, frame.detail))
    for tail, head, kind in figure.links:
        graph.add_edge(tail, head, color=_COLOURS.get(kind, "black"))
    return str(graph.to_string())


def _label(*lines: str) -> str:
    """Graphviz reads escapes and entities in a label, and takes one within < and > for HTML."""
    plain = (printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)
    return "".join(f"{line}\\n" for line in plain)


def graphml(step: Step, captions: Sequence[str]) -> str:
    """Nothing is folded. A weight is a node, with an edge to each of its readers."""
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(description="\n".join(map(printable, captions)))
    for weight in weights_of(step.nodes):
        graph.add_node(printable(weight.name), bytes=weight.stored_bytes, **_typed(weight))
    for node, cost in zip(step.nodes, costs(step.nodes), strict=True):
        name = printable(node.name)
        graph.add_node(name, op=printable(node.op), domain=printable(node.domain))
        graph.nodes[name].update(node.place._asdict() if node.place else {})
        graph.nodes[name].update({f"attribute.{k}": printable(str(v)) for k, v in node.attributes})
        if cost:
            graph.nodes[name].update(
                operations=cost.fixed, per_context_token=cost.per_context_token
            )
        graph.add_edges_from([(printable(weight.name), name) for weight in node.weights])
    for tail, head, edge in data_flow(step).edges(data=True):
        tensor = edge["tensor"]
        graph.add_edge(
            *map(printable, (tail, head)), tensor=printable(tensor.name), **_typed(tensor)
        )
    return "\n".join(nx.generate_graphml(graph, named_key_ids=True))


def _typed(tensor: Tensor) -> dict[str, str]:
    shape = "?" if tensor.shape is None else ", ".join(map(str, tensor.shape))
    return {"type": tensor.dtype, "shape": printable(shape)}
