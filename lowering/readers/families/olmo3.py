"""OLMo 3: OLMo 2 with a window on three blocks in four. Only the others' rope is scaled."""

from dataclasses import dataclass, replace

from lowering.model.spec import TwoRopeSpec
from lowering.readers.families import olmo2
from lowering.readers.family import Family


@dataclass(frozen=True, kw_only=True)
class Olmo3Spec(TwoRopeSpec, olmo2.Olmo2Spec):
    architecture: str = "olmo3"


FAMILY = Family(
    name="olmo3",
    spec=Olmo3Spec,
    hugging_face=replace(
        olmo2.HUGGING_FACE,
        model_types=("olmo3",),
        classes=("Olmo3ForCausalLM",),
        defaults={**olmo2.HUGGING_FACE.defaults, "rope_theta": 5e5, "sliding_window": 4096},
        windows="by_default",
        full_attention_period=4,
        window_theta="rope_theta",
    ),
)
