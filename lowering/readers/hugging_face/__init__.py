"""The Hugging Face format: config.json and model.safetensors, as transformers reads them."""

import re

from lowering.model.spec import BaseSpec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.family import HuggingFace, all_families
from lowering.readers.hugging_face.config import COMMON_KEYS, read_config
from lowering.readers.hugging_face.multimodal import OTHER_MODULES
from lowering.readers.source import Config

_HOLDERS = re.compile(r"^((language_)?model\.)+")


def _family(spec: BaseSpec) -> HuggingFace:
    return all_families()[spec.architecture].hugging_face


def _bare_name(spec: BaseSpec, stored_name: str) -> str:
    """transformers adds or removes the modules that hold the decoder, wherever it was saved."""
    return _HOLDERS.sub("", _family(spec).usual_name(stored_name))


def _is_harmless(config: Config, spec: BaseSpec, stored_name: str) -> bool:
    if config.left_out and _bare_name(spec, stored_name).partition(".")[0] in OTHER_MODULES:
        return True
    unused = _family(spec).is_unused(spec, stored_name)
    return unused or f".{stored_name}".endswith(".rotary_emb.inv_freq")


HUGGING_FACE = CheckpointFormat(
    config_file="config.json",
    weights_file="model.safetensors",
    typical_keys={"model_type", "architectures", "rope_theta", *COMMON_KEYS.values()},
    read_config=read_config,
    stored_name=lambda spec, name: _family(spec).tensors.stored_name(name),
    bare_name=_bare_name,
    is_harmless=_is_harmless,
    convert=lambda spec, name, weight: _family(spec).convert(spec, name, weight),
)
