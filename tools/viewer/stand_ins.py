"""What takes the place of faulty fields and of absent weights, so that the rest can be drawn."""

import dataclasses
import re
from typing import Any

import numpy as np

from lowering.errors import LoweringError
from lowering.model.spec import Spec
from lowering.passes.checks.validate_sizes import LIMITS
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
_STAND_INS |= {f.name: f.default for f in dataclasses.fields(Spec) if f.name not in _STAND_INS}


def nearest_spec(config: Config) -> tuple[Spec, dict[str, Any]]:
    """A valid Spec, and the fields in it that are not the config's."""
    replaced: dict[str, Any] = {}
    while True:
        try:
            # With no names of the user's, each fault speaks of the Spec's own fields.
            return validated_spec(Config("", {**config.values, **replaced})), replaced
        except LoweringError as error:
            named = re.findall(r"\w+", str(error).splitlines()[0])
            untried = [field for field in _STAND_INS if field not in replaced]
            # The one fault that names no field is rope scaling that does not fit.
            field = next((field for field in untried if field in named), "rope_scaling")
            if field in replaced:
                raise
            replaced[field] = _STAND_INS[field]


def blank_weights(spec: Spec, dtype: np.dtype[Any]) -> dict[str, Weight]:
    """All ones. Quantizing samples every matrix, and drawing random rows for that takes seconds."""

    def ones(shape: tuple[int, ...]) -> Weight:
        return Weight(shape, dtype, lambda start, stop: np.ones((stop - start, *shape[1:]), dtype))

    return {name: ones(shape) for name, shape in spec.weight_shapes().items()}
