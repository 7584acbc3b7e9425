"""The page: one file that holds every step's graph, the figures, and the script that shows them."""

import inspect
import json
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import jinja2

from lowering.ops.catalog import OPS
from lowering.ops.record import DOMAIN
from lowering.ops.traits import Cost
from lowering.targets import TARGETS
from lowering.tools.viewer.architecture import architecture
from lowering.tools.viewer.cost import costs
from lowering.tools.viewer.figure import Figure
from lowering.tools.viewer.sheets import sheets
from lowering.tools.viewer.snapshot import Node, Place, Step, Tensor
from lowering.tools.viewer.summary import facts
from lowering.tools.viewer.svg import embedded_svg, page_file
from lowering.tools.viewer.viewed_model import ViewedModel
from lowering.tools.viewer.wording import printable

_STYLES = "figure.css", "page.css"
_SCRIPTS = "model.js", "pane.js", "panel.js", "search.js", "page.js"
_Item = TypeVar("_Item", bound=Hashable)


class _Table(dict[_Item, int], Generic[_Item]):
    """Numbers each distinct item. Most nodes outlast a pass, and most blocks share a figure."""

    def __missing__(self, item: _Item) -> int:
        self[item] = number = len(self)
        return number


def page(viewed: ViewedModel) -> str:
    template: jinja2.Template = jinja2.Template(page_file("page.html"), autoescape=True)
    # In a damaged graph, a name that is not UTF-8 is bytes.
    data = json.dumps(_data(viewed), separators=(",", ":"), default=repr)
    return template.render(
        title=printable(viewed.title),
        faults=list(map(printable, viewed.faults)),
        notes=list(map(printable, viewed.notes)),
        styles="\n".join(map(page_file, _STYLES)),
        scripts="\n".join(map(page_file, _SCRIPTS)),
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
    )


def _data(viewed: ViewedModel) -> dict[str, Any]:
    """page/model.js reads this."""
    tensors, figures = _Table[Tensor](), _Table[Figure]()
    nodes = _Table[tuple[Node, Cost | None]]()

    def step_data(step: Step) -> dict[str, Any]:
        pairs = zip(step.nodes, costs(step.nodes), strict=True)
        numbers = {node.name: nodes[node, cost] for node, cost in pairs}
        drawn = {
            _sheet_name(place): [
                figures[figure],
                [numbers[m.name] if isinstance(m, Node) else ~tensors[m] for m in meanings],
            ]
            for place, (figure, meanings) in sheets(step, viewed.decoder)
        }
        return vars(step) | {"nodes": list(numbers.values()), "sheets": drawn}

    def node_data(node: Node, cost: Cost | None) -> list[Any]:
        inputs, outputs = ([tensors[t] for t in side] for side in (node.inputs, node.outputs))
        return [node.name, node.op, node.domain, node.place, inputs, outputs, node.attributes, cost]

    overview, opens = architecture(viewed)
    target = TARGETS[viewed.target]
    return {
        "facts": facts(viewed),
        "loopCount": viewed.decoder.loop_count,
        "blockCount": len(viewed.decoder.blocks),
        "architecture": {
            "figure": figures[overview],
            "opens": opens,
            "frames": [box.frame for box in overview.boxes],
        },
        "steps": list(map(step_data, viewed.steps)),
        "nodes": [node_data(*entry) for entry in nodes],
        "tensors": list(tensors),
        "figures": list(map(embedded_svg, figures)),
        "ownDomain": DOMAIN,
        "kernelProvider": target.provider if target.kept_ops else None,
        "ownOps": {
            name: {
                "summary": (op.body.__doc__ or "").partition("\n")[0],
                "inputs": list(inspect.signature(op.body).parameters),
                "kernels": sorted(op.kernels),
            }
            for name, op in OPS.items()
        },
    }


def _sheet_name(place: Place | None) -> str:
    return f"{place.loop}.{place.block}" if place else "ends"
