"""What takes the place of faulty fields and of absent weights, so that the rest can be drawn."""

import dataclasses
from typing import Any

import numpy as np

from lowering.errors import LoweringError
from lowering.model.decoder import Decoder
from lowering.model.spec import BaseSpec
from lowering.passes.checks.validate_sizes import LIMITS
from lowering.readers.family import spec_class
from lowering.readers.source import Config
from lowering.readers.validation import validated_spec
from lowering.weights.lazy import Weight

# Where a fault names several fields, the earliest of these gives way: it decides the least.
_STAND_INS: dict[str, Any] = {
    "windowed_blocks": None,
    "sliding_window": None,
    "loop_window": 1,
    "key_value_head_count": 1,
    "head_width": 2,
    "query_head_count": 1,
    "feed_forward_width": 1,
    "vocabulary_size": 1,
    "model_width": 2,
    "maximum_context": LIMITS["maximum_context"],
    "block_count": 1,
}


def nearest_spec(config: Config) -> tuple[BaseSpec, dict[str, Any]]:
    """Give a valid spec, and the fields in it that are not the config's."""
    fields = dataclasses.fields(spec_class(config.values))
    stand_ins = _STAND_INS | {f.name: f.default for f in fields if f.name not in _STAND_INS}
    replaced: dict[str, Any] = {}
    while True:
        try:
            return validated_spec(Config("", {**config.values, **replaced})), replaced
        except LoweringError as error:
            untried = set(error.faults[0].fields) - replaced.keys()
            if not untried:
                raise
            field = min(untried, key=list(stand_ins).index)
            replaced[field] = stand_ins[field]


def blank_weights(decoder: Decoder, dtype: np.dtype[Any]) -> dict[str, Weight]:
    """All ones. Quantizing samples every matrix, and drawing random rows for that takes seconds."""

    def ones(shape: tuple[int, ...]) -> Weight:
        return Weight(shape, dtype, lambda start, stop: np.ones((stop - start, *shape[1:]), dtype))

    return {name: ones(shape) for name, shape in decoder.weight_shapes().items()}
