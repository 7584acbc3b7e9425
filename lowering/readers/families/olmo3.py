"""OLMo 3: OLMo 2 with a window on three blocks in four. Only the others' rope is scaled."""

from dataclasses import dataclass, replace

from lowering.model.spec import TwoRopeSpec
from lowering.readers.draft import Draft
from lowering.readers.families import olmo2
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.windows import PATTERN, WINDOW
from lowering.rope import YarnScaling

_THETA = 5e5


@dataclass(frozen=True, kw_only=True)
class Olmo3Spec(TwoRopeSpec, olmo2.Olmo2Spec):
    architecture: str = "olmo3"


def _is_olmo3(draft: GgufDraft) -> bool:
    """llama.cpp's converter calls it `olmo2`, and Ollama's `olmo3`."""
    has_window = bool(draft.document.get(draft.key(WINDOW)))
    return draft.architecture == "olmo3" or (draft.architecture == "olmo2" and has_window)


def _read_ropes(draft: GgufDraft) -> None:
    own = "rope.freq_base_swa"
    draft.take("window_rope_theta", draft.key(own if draft.has(own) else "rope.freq_base"))
    # Ollama's converter and llama.cpp's older one keep YaRN's amplitude here, with 1 for none.
    if isinstance(scaling := draft.values.get("rope_scaling"), YarnScaling):
        amplitude = draft.parse(draft.key("rope.scaling.attn_factor"), float | None)
        if amplitude not in (None, 1):
            draft.values["rope_scaling"] = replace(scaling, attention_factor=amplitude)


def _read_one_theta(draft: Draft) -> None:
    """Older configs give one theta for both kinds of block."""
    if draft.get("rope_parameters") == {"rope_type": "default", "rope_theta": _THETA}:
        del draft.document["rope_parameters"]
    if draft.get("rope_theta") != _THETA and not draft.get("rope_parameters"):
        draft.refuse(
            f"transformers 4 gives {draft.show('rope_theta')} to the windowed layers, and 5 does "
            "not; state each layer type's in rope_parameters"
        )


FAMILY = Family(
    name="olmo3",
    spec=Olmo3Spec,
    hugging_face=replace(
        olmo2.HUGGING_FACE,
        model_types=("olmo3",),
        classes=("Olmo3ForCausalLM",),
        defaults={**olmo2.HUGGING_FACE.defaults, "rope_theta": _THETA, "sliding_window": 4096},
        windows="by_default",
        full_attention_period=4,
        window_theta="rope_theta",
        prepare=_read_one_theta,
    ),
    gguf=replace(
        olmo2.GGUF,
        architecture="olmo3",
        defaults={PATTERN: 4},
        windows="by_pattern",
        finish=_read_ropes,
        recognize=_is_olmo3,
    ),
)
