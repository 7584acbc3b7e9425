"""Questions about a graph's structure: what feeds what, and which blocks are alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

import networkx as nx

from lowering.tools.viewer.snapshot import Node, Place, Step, Tensor

_BLOCK_NUMBER = re.compile(r"^(?:blocks|past_key_values|present)\.(\d+)\.")


def data_flow(step: Step) -> nx.MultiDiGraph[str]:
    """Nodes by name, each with its `node`. An edge carries a `tensor`, whose name is its key."""
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    producers: dict[str, str] = {}
    for node in step.nodes:
        graph.add_node(node.name, node=node)
        for tensor in node.inputs:
            if tensor.name in producers:
                graph.add_edge(producers[tensor.name], node.name, tensor.name, tensor=tensor)
        producers.update((tensor.name, node.name) for tensor in node.outputs if tensor.name)
    return graph


def by_place(step: Step) -> dict[Place | None, list[Node]]:
    """Each block's nodes in order. Those before and after the blocks go under None."""
    places = defaultdict(list)
    for node in step.nodes:
        places[node.place].append(node)
    return places


def identical_blocks(step: Step) -> list[list[Place]]:
    """Groups of blocks with the same ops, attributes, shapes and wiring, in order of appearance."""
    groups = defaultdict(list)
    for place, nodes in by_place(step).items():
        if place is not None:
            groups[place.loop > 0, _signature(nodes)].append(place)
    return list(groups.values())


def _signature(nodes: list[Node]) -> Hashable:
    made = {t.name: (i, k) for i, node in enumerate(nodes) for k, t in enumerate(node.outputs)}
    return tuple(
        (node.op, node.attributes, *[(made.get(t.name), t.dtype, t.shape) for t in node.inputs])
        for node in nodes
    )


def block_of(weight: Tensor) -> int | None:
    found = _BLOCK_NUMBER.match(weight.name)
    return int(found[1]) if found else None


def name_in_block(tensor: Tensor) -> str:
    """A weight's or a cache's name without its block's number."""
    return _BLOCK_NUMBER.sub("", tensor.name)


def weights_of(nodes: Iterable[Node]) -> list[Tensor]:
    """Each weight once, however many nodes read it."""
    return list({weight.name: weight for node in nodes for weight in node.weights}.values())
