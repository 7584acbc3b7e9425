"""Match an adapter's tensors with its base's, and say what the merged model's config is."""

import re
from dataclasses import dataclass, replace
from functools import partial

from lowering.errors import refuse
from lowering.model.spec import BaseSpec
from lowering.passes.checks.validate_tensors import validate_tensors
from lowering.readers.folder import Folder
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.lora import arithmetic
from lowering.readers.lora.settings import Settings
from lowering.readers.shards import read_shards
from lowering.readers.source import Config, Tensors
from lowering.readers.tensor_map import stored_parameters
from lowering.weights.lazy import Weight
from lowering.weights.roles import Parameter

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_EMBEDDING_WEIGHT, _HEAD_WEIGHT = "token_embedding.weight", "language_model_head.weight"
_MAGNITUDE = "lora_magnitude_vector"

# PEFT saves these beside a resized module's own weight, which is the one that it loads.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_WRAPPING = re.compile(rf"^base_model\.model\.|\.base_layer(?=\.)|(?<={_MAGNITUDE})\.weight$")


def read_changes(folder: Folder) -> dict[str, Weight]:
    """Read the adapter's header, and name each tensor after the base's module that it changes."""
    origin = folder.origin(WEIGHTS_FILE)
    stored = read_shards(
        folder, origin, [WEIGHTS_FILE], lambda name: bool(_SPARE_COPY.search(name))
    )
    return {_WRAPPING.sub("", name): weight for name, weight in stored.items()}


@dataclass(frozen=True)
class Adapter:
    origin: str
    settings: Settings
    changes: dict[str, Weight]
    """Factors, and whole tensors that take the place of the base's."""
    base_config: Config

    @property
    def base_is_tied(self) -> bool:
        return self.base_config.values.get("tied_embeddings") is True

    def merged_config(self) -> Config:
        """An adapter may bring a larger vocabulary, and may part the head from the embedding."""
        values, names = dict(self.base_config.values), dict(self.base_config.names)
        if self.base_is_tied and self._unties():
            values["tied_embeddings"] = False
        if (embedding := self._replacement(f"{_EMBEDDING}.weight")) and embedding.shape:
            values["vocabulary_size"] = embedding.shape[0]
            names["vocabulary_size"] = f"the row count of the embedding in {self.origin}"
        return replace(self.base_config, values=values, names=names)

    def merged(self, spec: BaseSpec, base: Tensors) -> Tensors:
        """Give the merged model's tensors, by the base's names for them."""
        self._check(spec)
        if self.base_is_tied and not spec.tied_embeddings:
            base = _untied(spec, base)
        stored, whole = dict(base.stored), arithmetic.factor_reader()
        for usual, (name, shape, role, _) in _stored_parameters(spec).items():
            if (weight := stored.get(base.stored_name(name))) is None:
                continue  # validation names it
            module, _, parameter = usual.rpartition(".")
            if replacement := self._replacement(usual):
                weight = arithmetic.rounded(replacement, weight.dtype)
            if weight.shape != shape:
                continue
            if role.is_matrix and self._has_factors(module):
                embeds = _is_table(module)
                merge = arithmetic.merged_embedding if embeds else arithmetic.merged_projection
                weight = merge(weight, self._update(module), whole)
            if parameter == "bias" and (bias := self.changes.get(f"{module}.lora_B.bias")):
                weight = arithmetic.merged_bias(weight, bias, self.settings.scale(module))
            stored[base.stored_name(name)] = weight
        return replace(base, origin=f"{base.origin}, merged with {self.origin}", stored=stored)

    def _unties(self) -> bool:
        """Whether the embedding and the head differed while the adapter was trained.

        PEFT's merge would add each one's update to both, which is not the model that was trained.
        """
        settings = self.settings
        if settings.ensure_weight_tying and not (settings.saves(_HEAD) or settings.targets(_HEAD)):
            # The head shared the embedding's copy or factors, though not DoRA's magnitudes.
            alike = not settings.use_dora and settings.scale(_HEAD) == settings.scale(_EMBEDDING)
            if alike and self._has_factors(_HEAD) == self._has_factors(_EMBEDDING):
                return settings.saves(_EMBEDDING) and f"{_HEAD}.weight" not in self.changes
        return any(settings.saves(end) or self._has_factors(end) for end in (_EMBEDDING, _HEAD))

    def _replacement(self, name: str) -> Weight | None:
        """A tied matrix is replaced under either name, unless that name has a copy of its own."""
        if name not in self.changes and self.base_is_tied:
            for one, other in ((_EMBEDDING, _HEAD), (_HEAD, _EMBEDDING)):
                if name == f"{one}.weight" and not self.settings.saves(other):
                    return self.changes.get(f"{other}.weight")
        return self.changes.get(name)

    def _has_factors(self, module: str) -> bool:
        return _factor_names(module)[0] in self.changes

    def _update(self, module: str) -> arithmetic.Update:
        down, up = (self.changes[name] for name in _factor_names(module))
        magnitude = self.changes.get(f"{module}.{_MAGNITUDE}")
        return arithmetic.Update(down, up, self.settings.scale(module), magnitude)

    def _check(self, spec: BaseSpec) -> None:
        """Refuse tensors that PEFT would skip, and the absence of any that it would make up."""
        expected = {}
        untied = replace(spec, tied_embeddings=False)
        for usual, (_, shape, role, _) in _stored_parameters(untied).items():
            module, _, parameter = usual.rpartition(".")
            if usual in self.changes or self.settings.saves(module):
                expected[usual] = shape
            if role.is_matrix and self._is_adapted(module):
                expected |= self._factor_shapes(module, shape)
            if parameter == "bias" and f"{module}.lora_B.bias" in self.changes:
                expected[f"{module}.lora_B.bias"] = shape
        refuse(self.origin, validate_tensors(expected, self.changes))

    def _is_adapted(self, module: str) -> bool:
        shares = module == _HEAD and self.settings.ensure_weight_tying and self._has_factors(_HEAD)
        return shares or self.settings.targets(module)

    def _factor_shapes(self, module: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        outputs, inputs = shape[::-1] if _is_table(module) else shape
        rank, (down, up) = self.settings.rank(module), _factor_names(module)
        magnitude = {f"{module}.{_MAGNITUDE}": (outputs,)} if self.settings.use_dora else {}
        return {down: (rank, inputs), up: (outputs, rank), **magnitude}


def _stored_parameters(spec: BaseSpec) -> dict[str, Parameter]:
    parameters = spec.decoder().parameters.values()
    return stored_parameters(parameters, partial(HUGGING_FACE.stored_name, spec))


def _is_table(module: str) -> bool:
    """Gemma 4 has a second one, whose name goes on from the first's."""
    return module.startswith(_EMBEDDING)


def _factor_names(module: str) -> tuple[str, str]:
    if _is_table(module):
        return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _untied(spec: BaseSpec, base: Tensors) -> Tensors:
    """Give a tied model's one matrix both its names."""
    stored, ends = dict(base.stored), (_EMBEDDING_WEIGHT, _HEAD_WEIGHT)
    if matrix := stored.pop(base.stored_name(_EMBEDDING_WEIGHT), None):
        stored |= {HUGGING_FACE.stored_name(spec, end): matrix for end in ends}

    def stored_name(name: str) -> str:
        return HUGGING_FACE.stored_name(spec, name) if name in ends else base.stored_name(name)

    return replace(base, stored=stored, stored_name=stored_name)
