"""The model as a whole, in a few facts."""

from lowering.ops.traits import total
from lowering.tools.viewer.cost import costs
from lowering.tools.viewer.structure import weights_of
from lowering.tools.viewer.viewed_model import ViewedModel
from lowering.tools.viewer.wording import count, operations, size_of


def facts(viewed: ViewedModel) -> dict[str, str]:
    """Totals that would rest on a stand-in are left out."""
    decoder, built, lowered = viewed.decoder, viewed.steps[0], viewed.steps[-1]
    known: dict[str, str] = {
        "architecture": decoder.architecture,
        "target": viewed.target,
        "precision": viewed.precision,
    }
    if viewed.stand_ins:
        return known
    outputs = (tensor for node in lowered.nodes if node.place for tensor in node.outputs)
    return known | {
        "activations": next((tensor.dtype for tensor in outputs if tensor.is_block_output), "?"),
        "context": f"{decoder.maximum_context:,}",
        "parameters": count(decoder.parameter_count()),
        "weights": size_of(weights_of(lowered.nodes)),
        "operations per token": operations(total(costs(built.nodes))),
    }
