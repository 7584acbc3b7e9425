"""A tiny checkpoint of each family, and what its oracle gives."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from readers.families import loopcoder_v2
from readers.families.configs import CONFIGS, config_of
from readers.running import IDS, PARITY, logits_of, random_model, recorded

_FOLDER = tempfile.TemporaryDirectory()
FAMILIES = [*CONFIGS, "ouro"]


class Tiny(NamedTuple):
    folder: Path
    logits: Any
    """The oracle's, for IDS."""
    model: Any = None
    """transformers', if that is the oracle."""


@functools.cache
def tiny(family, **changes):
    """The folder must not be changed."""
    if family == "ouro":
        return Tiny(PARITY / "ouro-small", recorded("ouro-small")[0])
    folder, config = Path(tempfile.mkdtemp(dir=_FOLDER.name)), config_of(family, **changes)
    if family == "iquestpltcoder":
        tensors = loopcoder_v2.save_random(folder, config)
        return Tiny(folder, loopcoder_v2.logits(config, tensors, IDS).numpy())
    model = random_model(folder, config)
    model.set_attn_implementation("eager")  # the others leave out the cap
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(0.5 + torch.rand(1))
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return Tiny(folder, logits_of(model), model)
