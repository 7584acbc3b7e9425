"""The opening picture: identical blocks folded into one, and each block into its main parts."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import networkx as nx

from lowering.tools.viewer.figure import Box, Figure, Frame, Link
from lowering.tools.viewer.parts import GATE, PROJECTIONS, describe, module_part, parts_of
from lowering.tools.viewer.snapshot import Place, Tensor
from lowering.tools.viewer.structure import (
    block_of,
    by_place,
    data_flow,
    identical_blocks,
    weights_of,
)
from lowering.tools.viewer.viewed_model import ViewedModel
from lowering.tools.viewer.wording import numbered, size_of


class _Key(NamedTuple):
    part: str
    group: int | None = None
    """Which group of identical blocks it is in."""


_CACHE = _Key("cache")


def architecture(viewed: ViewedModel) -> tuple[Figure, list[Place | None]]:
    """The figure, and the block that each of its boxes opens."""
    # The earliest step that has the loop's own ops is the last that no target has shaped.
    fused = (step for step in viewed.steps if any(n.op == "GatedResidual" for n in step.nodes))
    step = next(fused, viewed.steps[0])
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
            box = describe(key.part, node, viewed)._replace(frame=key.group)
            folded.add_node(key, box=box, opens=node.place)
    frames = tuple(_frame(group, viewed) for group in groups)
    for tail, head, edge in data_flow(step).edges(data=True):
        if tail in keys and head in keys and keys[tail] != keys[head]:
            _connect(folded, keys[tail], keys[head], edge["tensor"], frames)
    rows = _add_weights(folded, viewed, groups)
    if _CACHE in folded:
        readers = list(folded.successors(_CACHE))
        branches = folded.successors(readers[1]._replace(part=PROJECTIONS))
        rows.insert(1, _around(_CACHE, list(dict.fromkeys([*readers, *branches]))))

    index = {key: number for number, key in enumerate(folded)}
    figure = Figure(
        boxes=tuple(folded.nodes[key]["box"] for key in folded),
        links=tuple(Link(index[a], index[b], folded[a][b]["kind"]) for a, b in folded.edges),
        frames=frames,
        rows=tuple(tuple(index[key] for key in row) for row in rows),
        between=tuple(index[row[1]] for row in rows if len(row) > 2),
        roomy=True,
    )
    return figure, [folded.nodes[key]["opens"] for key in folded]


def _connect(
    folded: nx.DiGraph[_Key], tail: _Key, head: _Key, tensor: Tensor, frames: tuple[Frame, ...]
) -> None:
    def add(key: _Key, box: Box, beside: _Key) -> _Key:
        folded.add_node(key, box=box, opens=folded.nodes[beside]["opens"])
        return key

    if tail.group == head.group:
        if not tensor.is_block_output:
            folded.add_edge(tail, head, kind="flow")
    elif tensor.is_block_output:
        # The residual stream enters a block in several places. The first stands for them all.
        entry = head if head.group is None else next(k for k in folded if k.group == head.group)
        if tail.group is None or head.group is None:
            folded.add_edge(tail, entry, kind="flow")
            return
        # A line from the foot of one frame to the top of the next would cross every other.
        to, source = (frames[group].title.lower() for group in (head.group, tail.group))
        leaving = add(_Key(f"to {to}"), Box("port", "Hidden state", f"to {to}"), tail)
        coming = add(_Key(f"from {source}"), Box("port", "Hidden state", f"from {source}"), head)
        folded.add_edges_from([(tail, leaving), (coming, entry)], kind="flow")
    else:
        add(_CACHE, Box("cache", "Loop 1's cache", "each block's keys and values"), tail)
        own = [key for key in folded.successors(tail) if key.group == tail.group]
        folded.add_edges_from([(tail, _CACHE), *((_CACHE, k) for k in (*own, head))], kind="cache")
        folded.nodes[head]["box"] = folded.nodes[head]["box"]._replace(title="Global attention")


def _add_weights(
    folded: nx.DiGraph[_Key], viewed: ViewedModel, groups: list[list[Place]]
) -> list[list[_Key]]:
    """Sizes are the last step's, so that they are what the export stores."""
    readers: dict[tuple[str, frozenset[int]], list[_Key]] = defaultdict(list)
    for key in folded:
        if key.group is not None and key.part != GATE:  # its weights are too small to show
            readers[key.part, frozenset(place.block for place in groups[key.group])].append(key)

    # A target may fuse a norm into the block before, so weights go by name and not by reader.
    stored = weights_of(viewed.steps[-1].nodes)
    rows = []
    for (part, blocks), keys in readers.items():
        if weights := [w for w in stored if block_of(w) in blocks and module_part(w) == part]:
            largest = max(weights, key=lambda weight: weight.stored_bytes)
            kind = largest.dtype if largest.is_float else "quantized"
            size = "" if viewed.stand_ins else f"{size_of(weights)}, {kind}"
            box = Box("weight", "Weights", size, keys[0].group)
            if len(keys) > 1:
                box = Box("weight", "Shared weights", size)
            store = _Key(f"weights of {part}", keys[0].group)
            folded.add_node(store, box=box, opens=folded.nodes[keys[0]]["opens"])
            folded.add_edges_from([(store, key) for key in keys], kind="weight")
            rows.append(_around(store, keys))
    return rows


def _around(store: _Key, readers: list[_Key]) -> list[_Key]:
    return [readers[0], store, *readers[1:]]


def _frame(group: list[Place], viewed: ViewedModel) -> Frame:
    loops, blocks = {place.loop + 1 for place in group}, {place.block for place in group}
    looped = viewed.spec.loop_count > 1
    title = numbered("Loop", loops) if looped else numbered("Block", blocks)
    if "block_count" in viewed.stand_ins:
        return Frame(title if looped else "Blocks", "× ?", stacked=True)
    repeats = f"× {len(group)} blocks" if looped and len(group) > 1 else f"× {len(group)}"
    return Frame(title, repeats, stacked=len(group) > 1)
