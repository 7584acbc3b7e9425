"""IQuest-Coder Loop, which runs its blocks several times with a gate in each later loop."""

from dataclasses import replace

from lowering.readers.families import iquest, llama
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft

_GGUF_KEYS = {"loop_count": "loop.num", "loop_window": "loop.window_size"}


def _is_looped(draft: GgufDraft) -> bool:
    """Tell a looped GGUF file by its gates. Run as a plain Llama, it writes fluent nonsense."""
    keys = [draft.key(name) for name in _GGUF_KEYS.values()]
    draft.asked |= set(keys)
    given = [key for key in keys if key in draft.document]
    gate = next((name for name in draft.tensors if ".loop_gate." in name), None)
    if not gate:
        if given and draft.get(keys[0]) != 1:
            draft.refuse(f"{draft.show(given[0])} is set, but no tensor is a loop_gate")
        return False
    if draft.architecture != "llama":
        draft.refuse(f"tensor {gate} has no meaning with the architecture {draft.architecture}")
        return False
    for key in keys:
        if key not in given:
            draft.refuse(f"tensor {gate} is a loop's gate, but {key} is missing")
    return given == keys


FAMILY = Family(
    name="iquestloopcoder",
    hugging_face=replace(
        iquest.HUGGING_FACE,
        model_types=("iquestloopcoder",),
        classes=("IQuestLoopCoderForCausalLM",),
        defaults={
            **iquest.HUGGING_FACE.defaults,
            "max_position_embeddings": 8192,
            "loop_num": 2,
            "loop_window_size": 64,
        },
        keys={
            **iquest.HUGGING_FACE.keys,
            "loop_count": "loop_num",
            "loop_window": "loop_window_size",
        },
        tensors=iquest.HUGGING_FACE.tensors | {"blocks.N.loop_gate": "model.gate_projections.N"},
        is_unused=lambda spec, name: spec.loop_count == 1 and ".gate_projections." in f".{name}",
    ),
    gguf=replace(
        llama.GGUF,
        keys=_GGUF_KEYS,
        tensors=llama.GGUF.tensors | {"blocks.N.loop_gate": "blk.N.loop_gate"},
        is_unused=lambda spec, name: spec.loop_count == 1 and ".loop_gate." in name,
        recognize=_is_looped,
    ),
)
