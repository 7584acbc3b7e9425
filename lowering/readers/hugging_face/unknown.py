"""Keys that nothing has read, and that sound as if they changed the model."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from lowering.readers.draft import Draft

_ARCHITECTURAL = re.compile(
    "rope|rotary|position|norm|attn|attention|window|head|gate|mlp|expert|residual|embed|layer|"
    "loop|recurren|exit|share|bias|scal|multiplier|activation|cap|clip"
)
_HARMLESS = (
    "*drop*",
    "*attn_implementation*",
    "*flash_att*",
    "output_attentions",
    "max_window_layers",
    "original_max_position_embeddings",
)


def unknown_settings(draft: Draft, judged: Iterable[str]) -> Iterator[str]:
    """Name those that are on. `judged` are further keys to leave alone, and may have wildcards."""
    known = *_HARMLESS, *judged
    for key, value in draft.document.items():
        is_known = key in draft.asked or any(fnmatchcase(key, pattern) for pattern in known)
        if value and not is_known and _ARCHITECTURAL.search(key):
            yield (
                f"{draft.show(key)} is not known with {draft.show('model_type')}, and may change "
                "the model; remove it if it does not"
            )
