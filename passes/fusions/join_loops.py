"""Take a step's loops through each matrix together, if later ones start from the previous token.

In LoopCoder-V2 all that a later loop needs to start is in a cache when a step begins. So a step can
read each weight once. A longer run cannot, as its tokens wait for one another's first loop.

The later loops are therefore built twice. The copy has rows only in a step, and joins them to the
first loop's. The original has rows in every other run, and stores the new keys of both.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowering.graph.editing import infer_types, insert_before, nodes_of, read_instead, take_over
from lowering.graph.parameters import role_of
from lowering.ops.catalog import record_of
from lowering.ops.cpu.paged_attention import CACHED_PAGED_ATTENTION
from lowering.ops.cpu.sequences import PACKED_LAST_POSITIONS
from lowering.ops.cpu.steps import (
    JOIN_ROWS,
    LAST_ROWS,
    OTHER_ROWS,
    PEEKING_ATTENTION,
    STEP_ROWS,
    TABLE_IF,
)
from lowering.ops.model.attention import SKIPS_OWN_VALUE
from lowering.ops.record import Op
from lowering.ops.standard import attributes_of, type_of
from lowering.passes.caches.add_caches import ring_window
from lowering.passes.caches.choose_rounded_caches import MARK

STEP_SUFFIX = ".step"
"""After the name of a later loop's block output, it names what that block gives in a step."""

_KEY, _VALUE, _KEY_TABLE = CACHED_PAGED_ATTENTION.places(["key", "value", "key_sequences"])


def join_loops(model: ir.Model) -> None:
    graph = model.graph
    later = _later_loops(graph)
    writers = [node for node in later if record_of(node) is CACHED_PAGED_ATTENTION]
    # Peeking copies a cache's window, so that must not be the whole context.
    if not later or not all(map(ring_window, writers)):
        return
    step = _Step(graph)
    copies = [copy for node in later if (copy := step.copy(node))]
    step.leave_out_of(later)
    for writer in writers:
        step.store_with(writer)
    (result,) = later[-1].outputs
    read_instead([result], insert_before(later[-1], JOIN_ROWS, result, step.value(result)))

    joiner = _Joiner(step.rows, {*later, *copies})
    for copy in copies:
        joiner.join(copy)
    RemoveUnusedNodesPass()(model)
    graph.sort()
    for node in graph:
        infer_types(node)


def _later_loops(graph: ir.Graph) -> list[ir.Node]:
    """Find what follows from the previous token's result, as far as the last block's output."""
    attentions = nodes_of(graph, CACHED_PAGED_ATTENTION)
    reached = {node for node in attentions if SKIPS_OWN_VALUE in node.metadata_props}
    for node in graph:
        if not reached.isdisjoint(node.predecessors()):
            reached.add(node)
    later = [node for node in graph if node in reached]
    while later and "block" not in later[-1].metadata_props:
        later.pop()
    return later


def _is_block_output(value: ir.Value) -> bool:
    return str(value.name).endswith(".output")


class _Step:
    """The copy of the later loops. Nodes are added anywhere, and sorted at the end."""

    def __init__(self, graph: ir.Graph) -> None:
        inputs = {value.name: value for value in graph.inputs}
        given = (inputs[n] for n in ("input_ids", "logit_count", "tokens_to_follow", "sequences"))
        self._first, self._sequences = graph[0], inputs["sequences"]
        (self.rows,) = insert_before(self._first, STEP_ROWS, *given).outputs
        self._table = self._only(TABLE_IF, self._sequences, in_step=1)
        self._values: dict[ir.Value, ir.Value] = {}
        self._stored: dict[ir.Node, list[ir.Value]] = {}

    def value(self, original: ir.Value | None) -> ir.Value:
        """Give what stands for a value in a step. Trimming drops no row of a step."""
        assert original is not None
        if self._is_table(original):
            return self._table
        if original not in self._values and self._has_rows(original):
            self._values[original] = self._only(LAST_ROWS, original)
        return self._values.get(original, original)

    def copy(self, node: ir.Node) -> ir.Node | None:
        op, inputs, output = record_of(node), list(map(self.value, node.inputs)), node.outputs[0]
        if op is PACKED_LAST_POSITIONS:
            self._values[output] = inputs[0]
            return None
        if op is CACHED_PAGED_ATTENTION:
            op, self._stored[node] = PEEKING_ATTENTION, [inputs[_KEY], inputs[_VALUE]]
            node.metadata_props.pop(MARK, None)  # there is no peeking at bytes
            if SKIPS_OWN_VALUE in node.metadata_props:
                inputs[_VALUE] = inputs[_KEY]  # the true one is not known yet, and has no weight
        copy = insert_before(node, op or node.op_type, *inputs, **attributes_of(node))
        self._values[output] = copy.outputs[0]
        if _is_block_output(output):
            copy.outputs[0].name = f"{output.name}{STEP_SUFFIX}"
        return copy

    def leave_out_of(self, nodes: list[ir.Node]) -> None:
        """Give these nodes no rows in a step."""
        inside = {output for node in nodes for output in node.outputs}
        emptied: dict[ir.Value, ir.Value] = {}
        for node in nodes:
            for place, x in enumerate(node.inputs):
                assert x is not None
                if x not in inside and x not in emptied and self._is_table(x):
                    emptied[x] = self._only(TABLE_IF, x, in_step=0)
                elif x not in inside and x not in emptied and self._has_rows(x):
                    emptied[x] = self._only(OTHER_ROWS, x)
                node.replace_input_with(place, emptied.get(x, x))

    def store_with(self, writer: ir.Node) -> None:
        """Have a node store a step's keys and values too."""
        for place, rows in zip((_KEY, _VALUE), self._stored[writer], strict=True):
            both = insert_before(writer, JOIN_ROWS, writer.inputs[place], rows)
            writer.replace_input_with(place, both.outputs[0])
        table = insert_before(writer, "Max", writer.inputs[_KEY_TABLE], self._table)
        writer.replace_input_with(_KEY_TABLE, table.outputs[0])

    def _only(self, op: Op, x: ir.Value, **attributes: int) -> ir.Value:
        return insert_before(x.producer() or self._first, op, x, self.rows, **attributes).outputs[0]

    def _is_table(self, value: ir.Value) -> bool:
        return type_of(value) == type_of(self._sequences)

    def _has_rows(self, value: ir.Value) -> bool:
        return value.const_value is None and len(type_of(value).shape) == 3


class _Joiner:
    """Makes one node of a copy and its twin in the first loop, on the rows of both."""

    def __init__(self, step_rows: ir.Value, later: set[ir.Node]) -> None:
        self._rows, self._later = step_rows, later
        self._beside: dict[ir.Value | None, ir.Value | None] = {}
        """For a copy's value, the first loop's that it has been joined to."""
        self._joined: dict[tuple[ir.Value | None, ...], ir.Value] = {}

    def join(self, copy: ir.Node) -> None:
        if (twin := self._twin(copy)) is None:
            return
        pairs = zip(twin.inputs, copy.inputs, strict=True)
        inputs = [a if a is b else self._both(twin, a, b) for a, b in pairs]
        op = record_of(copy) or copy.op_type
        (both,) = insert_before(twin, op, *inputs, **attributes_of(copy)).outputs
        (first,) = insert_before(twin, OTHER_ROWS, both, self._rows).outputs
        (last,) = insert_before(copy, LAST_ROWS, both, self._rows).outputs
        take_over(twin, first)
        take_over(copy, last)
        self._beside[last] = first
        if not _is_block_output(first):  # `verify` reads those, so they must stay in use
            self._joined[first, last] = both

    def _twin(self, copy: ir.Node) -> ir.Node | None:
        """Find the node of its block that does the same with its weights, or to joined values."""
        weights = [value for value in copy.inputs if role_of(value)]
        inputs = [self._beside.get(value, value) for value in copy.inputs]
        known = weights[0] if weights else inputs[0]
        for node in known.consumers() if known and "block" in copy.metadata_props else ():
            alike = (node.op_type, attributes_of(node)) == (copy.op_type, attributes_of(copy))
            if alike and node not in self._later and (weights or list(node.inputs) == inputs):
                return node
        return None

    def _both(self, place: ir.Node, first: ir.Value | None, last: ir.Value | None) -> ir.Value:
        if (first, last) not in self._joined:
            (self._joined[first, last],) = insert_before(place, JOIN_ROWS, first, last).outputs
            self._beside[last] = first
        return self._joined[first, last]
