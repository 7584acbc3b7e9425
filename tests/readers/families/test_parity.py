"""Each family against its oracle: on every target, in genai, in `verify`, and in training."""

from copy import deepcopy

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
from models import RUNTIMES, reference_logits
from readers.families import loopcoder_v2
from readers.families.configs import CONFIGS, config_of
from readers.families.zoo import FAMILIES, tiny
from readers.running import IDS, largest_error
from readers.tiny import load
from safetensors.torch import load_file

import lowering
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.tools.verify.operations import Operations
from lowering.tools.verify.verification import verify

_NOT_IN_FLOAT32_ON_CUDA = {
    "gemma2": "capped scores",
    "gemma4_text": "read twice",
    "iquestpltcoder": "read twice",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_gives_the_logits_of_the_oracle(family, exported):
    folder, expected, _ = tiny(family)
    for runtime, (target, open_folder) in RUNTIMES.items():
        if target == "cuda" and family in _NOT_IN_FLOAT32_ON_CUDA:
            with pytest.raises(lowering.LoweringError, match=_NOT_IN_FLOAT32_ON_CUDA[family]):
                exported(folder, target)
        else:
            assert largest_error(open_folder(exported(folder, target)), expected) < 1e-3, runtime


@pytest.mark.parametrize("family", FAMILIES)
def test_genai_gives_them_too(family, exported):
    folder, expected, _ = tiny(family)
    for target in ("cpu", "ort"):
        model = genai.Model(str(exported(folder, target)))
        running = genai.Generator(model, genai.GeneratorParams(model))
        for start, end in ((0, 9), (9, 10), (10, 11), (11, 23), (23, 24)):
            running.append_tokens(IDS[start:end].astype(np.int32))
            np.testing.assert_allclose(running.get_logits()[0, 0], expected[end - 1], atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_of_verify_gives_them_too(family):
    folder, expected, _ = tiny(family)
    spec, weights = load(folder)
    actual = reference_logits(spec.decoder(), Operations(weights), IDS.tolist())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes_a_rounded_export(family, exported):
    ways = [("cpu", "int4"), ("cuda", "fp16"), ("ort", "int8"), ("cpu", "int8"), ("onnx", "int4")]
    first, folder = FAMILIES.index(family), tiny(family).folder
    for way in {ways[0], ways[1 if family in _NOT_IN_FLOAT32_ON_CUDA else first % len(ways)]}:
        assert verify(exported(folder, *way), folder, threads=1).faults == [], way


@pytest.mark.parametrize("family", CONFIGS)
def test_training_gives_the_gradients_of_torch(family):
    folder, _, model = tiny(family)
    if model:
        model = deepcopy(model).requires_grad_()
        tensors = dict(model.named_parameters())
        logits = model(torch.tensor(IDS[None, :-1]), use_cache=False).logits[0]
    else:
        tensors = {
            n: one.requires_grad_() for n, one in load_file(folder / "model.safetensors").items()
        }
        logits = loopcoder_v2.logits(config_of(family), tensors, IDS[:-1])
    torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[1:])).backward()

    spec, weights = load(folder)
    _, gradients = lowering.Trainer(folder, threads=1).gradients(IDS[None, :-1], IDS[None, 1:])
    ours = {HUGGING_FACE.bare_name(spec, stored): one for stored, one in gradients.items()}
    names = {HUGGING_FACE.stored_name(spec, name): name for name in weights}
    for stored, tensor in tensors.items():
        actual, expected = ours[HUGGING_FACE.bare_name(spec, stored)], tensor.grad.numpy()
        if family == "dory" and tensor.ndim == 1:  # we train each gain as it is multiplied
            power = 2 if stored.endswith(("sqk", "s_gate")) else 1
            actual = power * actual * weights[names[stored]].whole() / tensor.detach().numpy()
        np.testing.assert_allclose(
            actual, expected, atol=1e-3 * np.abs(expected).max(), err_msg=stored
        )
