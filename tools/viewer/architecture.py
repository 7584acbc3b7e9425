"""The opening picture: identical blocks folded into one, and each block into its main parts."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from itertools import groupby
from typing import NamedTuple

import networkx as nx

from lowering.model.decoder import Decoder
from lowering.model.part import Label
from lowering.tools.viewer.figure import Box, Figure, Frame, Link
from lowering.tools.viewer.snapshot import Place, Step, Tensor
from lowering.tools.viewer.structure import (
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


_CACHE, _LOOP = "cache", "Loop"
_HEADS_RANK = 4  # of keys and values


def architecture(viewed: ViewedModel) -> tuple[Figure, list[Place | None]]:
    """The figure, and the block that each of its boxes opens."""
    step = viewed.steps[0]
    groups = _sections(viewed.decoder) or identical_blocks(step)
    keys = _keys(step, groups)

    details: dict[_Key, dict[str, None]] = defaultdict(dict)
    for node in step.nodes:
        if node.label:
            details[keys[node.name]].setdefault(node.label.detail)

    folded: nx.DiGraph[_Key] = nx.DiGraph()
    for node in step.nodes:
        if node.label and (key := keys[node.name]) not in folded:
            frame = key.group if node.place else None  # a frame's contents repeat for each block
            label = node.label._replace(detail=" or ".join(details[key]))
            folded.add_node(key, box=_box(label, frame, viewed), opens=node.place)
    frames = tuple(_frame(group, viewed) for group in groups)
    for tail, head, edge in data_flow(step).edges(data=True):
        if tail in keys and head in keys and keys[tail] != keys[head]:
            _connect(folded, keys[tail], keys[head], edge["tensor"], frames)
    rows = _add_weights(folded, viewed, keys)
    for cache in [key for key in folded if key.part == _CACHE]:
        readers = list(folded.successors(cache))
        feeder = next(key for key in folded.predecessors(readers[1]) if key != cache)
        branches = folded.successors(feeder)
        rows.insert(1, _around(cache, list(dict.fromkeys([*readers, *branches]))))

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


def _sections(decoder: Decoder) -> list[list[Place]]:
    """Cut the visits where looping or the kind of attention changes, if the blocks differ in that.

    Each section is one frame, whatever else its blocks differ in.
    """
    places = [Place(visit.loop, visit.block) for visit in decoder.visits()]
    looped = {place.block for place in places if place.loop}
    kinds = [(n in looped, type(block.attention)) for n, block in enumerate(decoder.blocks)]
    runs = groupby(places, lambda place: (kinds[place.block], place.loop > 0))
    return [list(run) for _, run in runs] if len(set(kinds)) > 1 else []


def _keys(step: Step, groups: list[list[Place]]) -> dict[str, _Key]:
    """Give each node's box, by name. What runs between two loops is drawn above the later one."""
    group_of = {place: index for index, group in enumerate(groups) for place in group}
    first = next(index for index, node in enumerate(step.nodes) if node.place)
    keys, group = {}, None
    for index, node in reversed(list(enumerate(step.nodes))):
        if node.place:
            group = group_of[node.place]
        if node.label:
            keys[node.name] = _Key(node.label.title, group if index >= first else None)
    return keys


def _box(label: Label, frame: int | None, viewed: ViewedModel) -> Box:
    if viewed.stand_ins.intersection(label.fields):
        return Box("fault", label.title, "see the faults", frame)
    return Box(label.kind, label.title, label.detail, frame)


def _connect(
    folded: nx.DiGraph[_Key], tail: _Key, head: _Key, tensor: Tensor, frames: tuple[Frame, ...]
) -> None:
    def add(key: _Key, box: Box, beside: _Key) -> _Key:
        folded.add_node(key, box=box, opens=folded.nodes[beside]["opens"])
        return key

    if tail.group == head.group:
        # What runs between two loops feeds the residual stream, which is drawn entering once.
        has_entered = folded.nodes[tail]["opens"] is None and any(folded.successors(tail))
        if tail.group is None or not (tensor.is_stream or has_entered):
            folded.add_edge(tail, head, kind="flow")
    elif tensor.is_block_output:
        # The residual stream enters a block in several places. The first stands for them all.
        entry = head if head.group is None else next(k for k in folded if k.group == head.group)
        if (
            tail.group is None
            or head.group is None
            or _is_loop(frames[tail.group]) != _is_loop(frames[head.group])
        ):
            folded.add_edge(tail, entry, kind="flow")
            return
        # A line from the foot of one frame to the top of the next would cross every other.
        to, source = (frames[group].title.lower() for group in (head.group, tail.group))
        leaving = add(_Key(f"to {to}"), Box("port", "Hidden state", f"to {to}"), tail)
        coming = add(_Key(f"from {source}"), Box("port", "Hidden state", f"from {source}"), head)
        folded.add_edges_from([(tail, leaving), (coming, entry)], kind="flow")
    elif len(tensor.shape or ()) == _HEADS_RANK:
        box = Box("cache", "Shared cache", "the last block's keys and values")
        if folded.nodes[head]["opens"].loop:
            box = Box("cache", "Loop 1's cache", "each block's keys and values")
        cache = add(_Key(_CACHE, tail.group), box, tail)
        own = [key for key in folded.successors(tail) if key.group == tail.group]
        folded.add_edges_from(
            [(tail, cache), *((cache, k) for k in (*own, head) if k != cache)], kind="cache"
        )
    elif folded.nodes[head]["box"].frame is not None:
        # As with the stream, a line across the frames would cross every other.
        port = Box("port", tail.part, "this block's", head.group)
        folded.add_edge(add(_Key(f"from {tail.part}", head.group), port, head), head, kind="flow")


def _add_weights(
    folded: nx.DiGraph[_Key], viewed: ViewedModel, keys: dict[str, _Key]
) -> list[list[_Key]]:
    """Add the weights of each box in a block that has a matrix, and give the rows they make."""
    parameters = viewed.decoder.parameters
    read: dict[_Key, set[str]] = defaultdict(set)
    for node in viewed.steps[0].nodes:
        if node.place:
            read[keys[node.name]].update(weight.name for weight in node.weights)
    readers: dict[frozenset[str], list[_Key]] = defaultdict(list)
    for key, names in read.items():
        if any(parameters[name].role.is_matrix for name in names):
            readers[frozenset(names)].append(key)

    # Sizes are the last step's, so that they are what the export stores.
    stored = [(_origin(w.name, parameters), w) for w in weights_of(viewed.steps[-1].nodes)]
    rows = []
    for owned, boxes in readers.items():
        if weights := [weight for origin, weight in stored if origin in owned]:
            largest = max(weights, key=lambda weight: weight.stored_bytes)
            kind = largest.dtype if largest.is_float else "quantized"
            size = "" if viewed.stand_ins else f"{size_of(weights)}, {kind}"
            box = Box("weight", "Weights", size, boxes[0].group)
            if len(boxes) > 1:
                box = Box("weight", "Shared weights", size)
            store = _Key(f"weights of {boxes[0].part}", boxes[0].group)
            folded.add_node(store, box=box, opens=folded.nodes[boxes[0]]["opens"])
            folded.add_edges_from([(store, key) for key in boxes], kind="weight")
            rows.append(_around(store, boxes))
    return rows


def _origin(name: str, declared: Container[str]) -> str:
    """Find the declared weight that a stored one was made of. Passes only lengthen its name."""
    while name and name not in declared:
        name = name.rpartition(".")[0]
    return name


def _around(store: _Key, readers: list[_Key]) -> list[_Key]:
    return [readers[0], store, *readers[1:]]


def _is_loop(frame: Frame) -> bool:
    return frame.title.startswith(_LOOP)


def _frame(group: list[Place], viewed: ViewedModel) -> Frame:
    loops, blocks = {place.loop + 1 for place in group}, {place.block for place in group}
    looped = any(visit.loop and visit.block in blocks for visit in viewed.decoder.visits())
    title = numbered(_LOOP, loops) if looped else numbered("Block", blocks)
    if "block_count" in viewed.stand_ins:
        return Frame(title if looped else "Blocks", "× ?", stacked=True)
    repeats = f"× {len(group)} blocks" if looped and len(group) > 1 else f"× {len(group)}"
    return Frame(title, repeats, stacked=len(group) > 1)
