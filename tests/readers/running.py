"""Logits from transformers, and from an export, to hold against each other."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lowering

PARITY = Path(__file__).parents[1] / "parity"
IDS = np.random.default_rng(0).integers(20, size=24)
_PROMPT_LENGTH = 7


def random_model(folder, config):
    """Write the config, and give transformers' model of it, with weights that all matter."""
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.5 if parameter.ndim == 1 else 2.5 / parameter.shape[1] ** 0.5)
    return model


def logits_of(model, ids=IDS):
    return model(torch.tensor(ids[None]), use_cache=False).logits[0].numpy()


def exported(source, folder, target="cpu"):
    return lowering.Session(lowering.export(source, folder / "export", target), threads=1)


def largest_error(session, expected, ids=IDS):
    """Over the whole text at once, and over a prompt that is followed by single steps."""
    sequence = session.sequence()
    steps = [sequence.feed(ids[:_PROMPT_LENGTH])]
    steps += [sequence.feed([token]) for token in ids[_PROMPT_LENGTH:]]
    errors = [session.logits([ids])[0] - expected, steps - expected[_PROMPT_LENGTH - 1 :]]
    return np.abs(np.concatenate(errors)).max()


def recorded(name):
    """A parity checkpoint's logits and ids."""
    arrays = np.load(PARITY / name / "expected.npz")
    return arrays["logits"][0], arrays["input_ids"][0]
