"""Users' ids and targets, checked, as the training graph's inputs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.runtime.token_ids import checked_rows

IGNORED = -100


def batch_inputs(
    spec: BaseSpec, ids: ArrayLike, targets: ArrayLike
) -> dict[str, NDArray[np.int64]]:
    ids, targets = _table("ids", ids), _table("targets", targets)
    if ids.shape != targets.shape:
        raise LoweringError(f"ids are {list(ids.shape)}, but targets are {list(targets.shape)}")
    if (tokens := ids.shape[1]) > spec.maximum_context:
        raise LoweringError(f"{tokens} tokens do not fit the context of {spec.maximum_context}")
    counted = targets[targets != IGNORED]
    if not counted.size:
        raise LoweringError(f"every target is ignored ({IGNORED}), so there is no loss")
    if (outside := counted[(counted < 0) | (counted >= spec.vocabulary_size)]).size:
        raise LoweringError(
            f"target {outside[0]} is outside the vocabulary of {spec.vocabulary_size}, "
            f"and is not {IGNORED}, which ignores a position"
        )
    mask = np.ones(ids.shape, np.int64)
    return {
        "input_ids": np.stack(checked_rows(ids, spec.vocabulary_size)),
        "attention_mask": mask,
        "position_ids": mask.cumsum(axis=1) - 1,
        "targets": np.ascontiguousarray(targets, np.int64),
    }


def _table(name: str, rows: ArrayLike) -> NDArray[Any]:
    try:
        table = np.asarray(rows)
    except ValueError:
        raise LoweringError(
            f"the rows of {name} differ in length; pad them on the right, with targets of {IGNORED}"
        ) from None
    if table.ndim != 2 or not table.size or table.dtype.kind not in "iu":
        raise LoweringError(
            f"{name} must be whole numbers of shape [batch, tokens], with at least one token, "
            f"not {table.dtype} of shape {list(table.shape)}"
        )
    return table
