"""The Hugging Face format: config.json and model.safetensors, as transformers reads them."""

from lowering.model.spec import BaseSpec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.family import all_families
from lowering.readers.hugging_face.config import COMMON_KEYS, read_config


def _stored_name(spec: BaseSpec, name: str) -> str:
    return all_families()[spec.architecture].hugging_face.tensors.stored_name(name)


def _spellings(stored_name: str) -> list[str]:
    """transformers adds or removes the decoder's prefix, so it loads a decoder saved alone."""
    return [stored_name, stored_name.removeprefix("model."), f"model.{stored_name}"]


def _is_harmless(spec: BaseSpec, stored_name: str) -> bool:
    unused = all_families()[spec.architecture].hugging_face.is_unused(spec, stored_name)
    return unused or f".{stored_name}".endswith(".rotary_emb.inv_freq")


HUGGING_FACE = CheckpointFormat(
    config_file="config.json",
    weights_file="model.safetensors",
    typical_keys={"model_type", "architectures", "rope_theta", *COMMON_KEYS.values()},
    read_config=read_config,
    stored_name=_stored_name,
    spellings=_spellings,
    is_harmless=_is_harmless,
)
