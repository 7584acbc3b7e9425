"""The settings in adapter_config.json, by PEFT's names and with PEFT's meanings."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from re import Pattern
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, StrictBool, ValidationError

from lowering.errors import refuse, type_faults
from lowering.text.files import Document

_Value = TypeVar("_Value")

_NUMBERS = ("r", "lora_alpha")

# Keys that bear only on training, or whose effect shows in the tensors that were saved.
_HARMLESS_KEYS = {
    "auto_mapping",
    "bias",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_bias",
    "lora_dropout",
    "merge_weights",
    "qalora_group_size",
    "runtime_config",
}

# For each key that chooses a variant: the values that we merge, and why not the others.
_VARIANTS: dict[str, tuple[tuple[object, ...], str]] = {
    "peft_type": (("LORA",), "only 'LORA' adapters are merged"),
    "task_type": (("CAUSAL_LM", None), "only a 'CAUSAL_LM' writes text"),
    "init_lora_weights": (
        (True, False, None, "gaussian", "eva", "orthogonal", "nora"),
        "the adapter may belong to altered base weights; have PEFT merge it",
    ),
}


def _checked_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from error
    return pattern


_Ending = Annotated[str, AfterValidator(_checked_pattern)]
_Alpha = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Modules = list[str] | Pattern[str]
"""The last parts of modules' names, or a pattern for whole names."""


class Settings(BaseModel, frozen=True):
    base_model_name_or_path: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    """The base model's."""
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[_Ending, PositiveInt] = {}
    alpha_pattern: dict[_Ending, _Alpha] = {}
    use_rslora: StrictBool = False
    use_dora: StrictBool = False
    target_modules: _Modules = ["q_proj", "v_proj"]
    exclude_modules: _Modules = []
    layers_to_transform: list[int] | int = []
    modules_to_save: list[str] = []
    ensure_weight_tying: StrictBool = False

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether a copy of the whole module was trained."""
        return any(f".{saved}." in f".{module}." for saved in self.modules_to_save)

    def targets(self, module: str) -> bool:
        """Whether PEFT gives this matrix a pair of factors."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _names(self.exclude_modules, module) or self.saves(module):
            return False
        if isinstance(targets, Pattern):
            every_block = targets.pattern == "all-linear" and ".layers." in module
            return every_block or _names(targets, module)
        if module in targets or layers == []:
            return _names(targets, module)
        chosen = layers if isinstance(layers, list) else [layers]
        return _names(targets, module) and any(f".layers.{layer}." in module for layer in chosen)


def read_settings(origin: str, document: Document) -> Settings:
    refuse(origin, _other_variants(document))
    # A null stands for the default, but a rank or an alpha that is guessed gives another model.
    given = {key: one for key, one in document.items() if one is not None or key in _NUMBERS}
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        by_key = {fault.place: fault for fault in type_faults(error, lambda path: path[0])}
        whole = {key: reprlib.repr(document.get(key)) for key in by_key}
        refuse(origin, (fault._replace(value=whole[key]) for key, fault in by_key.items()))
        raise


def _other_variants(document: Document) -> Iterator[str]:
    """PEFT gives each new variant a key that is off by default, so an unknown one must be off."""
    for key, (supported, reason) in _VARIANTS.items():
        if document.get(key) not in supported:
            yield f"{key} ({reprlib.repr(document.get(key))}) is not supported: {reason}"
    if document.get("peft_type") == "LORA":
        known = {*_HARMLESS_KEYS, *_VARIANTS, *Settings.model_fields}
        for key, value in document.items():
            is_note = isinstance(value, str) or key.startswith("_")
            if value and key not in known and not is_note:
                yield f"{key} ({reprlib.repr(value)}) is not supported; have PEFT merge the adapter"


def _first_match(values: Mapping[str, _Value], module: str, default: _Value) -> _Value:
    matches = (values[ending] for ending in values if re.fullmatch(rf"(.*\.)?({ending})", module))
    return next(matches, default)


def _names(modules: _Modules, module: str) -> bool:
    if isinstance(modules, Pattern):
        return bool(modules.fullmatch(module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules)
