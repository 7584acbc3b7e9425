"""The opening picture: identical blocks folded into one, and each block into its main parts."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import networkx as nx

from lowering.tools.viewer.figure import Box, Figure, Frame, Link
from lowering.tools.viewer.parts import EMBEDDING, HEAD, describe, module_part, parts_of
from lowering.tools.viewer.snapshot import Node, Place, Tensor
from lowering.tools.viewer.structure import by_place, data_flow, identical_blocks, weights_of
from lowering.tools.viewer.subject import Subject
from lowering.tools.viewer.wording import numbered, size_of


class _Key(NamedTuple):
    part: str
    group: int | None = None
    """Which group of identical blocks it is in."""


def architecture(subject: Subject) -> tuple[Figure, list[Place | None]]:
    """The figure, and the block that each of its boxes opens."""
    # The earliest step that has the loop's own ops is the last that no target has shaped.
    fused = (step for step in subject.steps if any(n.op == "GatedResidual" for n in step.nodes))
    step = next(fused, subject.steps[0])
    groups, places = identical_blocks(step), by_place(step)
    group_of = {place: index for index, group in enumerate(groups) for place in group}
    keys = {
        name: _Key(part, group_of[place] if place else None)
        for place, nodes in places.items()
        for name, part in parts_of(nodes).items()
    }

    folded: nx.DiGraph[_Key] = nx.DiGraph()
    for node in step.nodes:
        if (key := keys.get(node.name)) and key not in folded:
            box = describe(key.part, node, subject)._replace(frame=key.group)
            folded.add_node(key, box=box, opens=node.place)
    flow = data_flow(step)
    for tail, head, tensor in flow.edges(data="tensor"):
        if tail in keys and head in keys and keys[tail] != keys[head]:
            _connect(folded, keys[tail], keys[head], tensor, flow.nodes[tail]["node"])
    rows = _add_weights(folded, subject, groups)

    index = {key: number for number, key in enumerate(folded)}
    figure = Figure(
        boxes=tuple(box for _, box in folded.nodes(data="box")),
        links=tuple(Link(index[a], index[b], kind) for a, b, kind in folded.edges(data="kind")),
        frames=tuple(_frame(group, subject) for group in groups),
        rows=tuple(tuple(index[key] for key in row) for row in rows),
        roomy=True,
    )
    return figure, [place for _, place in folded.nodes(data="opens")]


def _connect(folded: nx.DiGraph[_Key], tail: _Key, head: _Key, tensor: Tensor, maker: Node) -> None:
    if head.part == HEAD:
        folded.add_edge(tail, head, kind="flow")
    elif tensor.is_block_output:
        # The residual stream enters a block in several places. The first stands for them all.
        entry = next(key for key in folded if key.group == head.group)
        if tail.group != head.group:
            folded.add_edge(tail, entry, kind="flow" if tail.part == EMBEDDING else "carry")
    elif tail.group == head.group:
        folded.add_edge(tail, head, kind="flow")
    else:
        cache = _Key("cache")
        if cache not in folded:
            box = Box("cache", "Loop 1's cache", "each block's keys and values")
            folded.add_node(cache, box=box, opens=maker.place)
        folded.add_edges_from([(tail, cache), (cache, head)], kind="cache")
        local = folded.nodes[head]["box"]
        folded.nodes[head]["box"] = local._replace(title="Global attention")


def _add_weights(
    folded: nx.DiGraph[_Key], subject: Subject, groups: list[list[Place]]
) -> list[list[_Key]]:
    """Sizes are the last step's, so that they are what the export stores."""
    final = by_place(subject.steps[-1])
    readers: dict[tuple[str, int], list[_Key]] = defaultdict(list)
    for key in folded:
        if key.group is not None:
            readers[key.part, groups[key.group][0].block].append(key)

    rows = []
    for (part, _), keys in readers.items():
        places = [place for key in keys for place in groups[key.group or 0]]
        read = weights_of(node for place in places for node in final[place])
        if weights := [weight for weight in read if module_part(weight) == part]:
            largest = max(weights, key=lambda weight: weight.stored_bytes)
            size = "" if subject.stand_ins else f"{size_of(weights)}, {largest.dtype}"
            shared = len({place.loop for place in places}) > 1
            box = Box("weight", "Shared weights" if shared else "Weights", size)
            store = _Key(f"weights of {part}", keys[0].group)
            alone = keys[0].group if len(keys) == 1 else None
            folded.add_node(store, box=box._replace(frame=alone), opens=places[0])
            folded.add_edges_from([(store, key) for key in keys], kind="weight")
            rows.append([keys[0], store, *keys[1:]])
    return rows


def _frame(group: list[Place], subject: Subject) -> Frame:
    loops, blocks = {place.loop + 1 for place in group}, {place.block for place in group}
    if "block_count" in subject.stand_ins:
        repeats, which = "× ?", "Blocks"
    else:
        repeats, which = f"× {len(group)}", numbered("Block", blocks)
    if subject.spec.loop_count > 1:
        which = f"{numbered('Loop', loops)}, {which.lower()}"
    return Frame(which, repeats, stacked=len(group) > 1)
