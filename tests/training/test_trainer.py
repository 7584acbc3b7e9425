import inspect
import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from readers.gguf.writing import contents, write_file
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from lowering import LoweringError, Session, Spec, Trainer, export
from lowering.model.random_weights import random_weights
from lowering.tools.verify.probe import PASSAGE
from lowering.training.graph import training_graph

PARITY = Path(__file__).parents[1] / "parity"
LOOPED, DENSE = PARITY / "loop-small", PARITY / "riftco-small"
SPEC = Spec(
    vocabulary_size=20,
    maximum_context=16,
    model_width=18,
    query_head_count=3,
    key_value_head_count=1,
    block_count=1,
    feed_forward_width=11,
)


def recorded(folder):
    results = dict(np.load(folder / "training.npz"))
    return (results.pop("input_ids"), results.pop("targets")), results


def assert_close(gradients, expected, tolerance):
    assert gradients.keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(gradients[name] - values).max() <= tolerance * np.abs(values).max(), name


def weights_of(trainer, folder):
    return load_file(trainer.save(folder) / "model.safetensors")


@pytest.fixture(scope="module")
def small():
    return Trainer(SPEC, random_weights=0)


def test_a_looped_models_gradients_match_mlx_lm():
    batch, expected = recorded(LOOPED)
    loss, gradients = Trainer(LOOPED).gradients(*batch)
    assert loss == pytest.approx(expected.pop("loss"), rel=1e-5)
    assert_close(gradients, expected, 1e-4)


def test_a_ggufs_gradients_have_its_names_and_hugging_faces_row_order():
    batch, expected = recorded(LOOPED)
    patterns = ["blk.0.attn_q.weight", "blk.1.loop_gate.weight"]
    loss, gradients = Trainer(LOOPED.with_suffix(".gguf"), trainable=patterns).gradients(*batch)
    assert loss == pytest.approx(expected["loss"], rel=1e-5)
    names = ["model.layers.0.self_attn.q_proj.weight", "model.gate_projections.1.weight"]
    assert_close(gradients, dict(zip(patterns, map(expected.get, names), strict=True)), 1e-4)


def test_a_quantized_gguf_is_tuned_from_its_decoded_weights(tmp_path):
    def exported_loss(source, name):
        logits = Session(export(source, tmp_path / name, precision="fp32")).logits(ids)
        picked = np.take_along_axis(logits, targets[..., None], 2)[..., 0]
        return np.mean(np.log(np.exp(logits).sum(2)) - picked)

    (ids, targets), _ = recorded(LOOPED)
    metadata, tensors = contents(LOOPED.with_suffix(".gguf"))
    for name, values in tensors.items():
        if values.ndim == 2 and "loop_gate" not in name:
            tensors[name] = "Q4_0", gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    source = write_file(tmp_path / "quantized.gguf", metadata, tensors)
    trainer = Trainer(source)
    before, after = trainer.step(ids, targets), trainer.gradients(ids, targets)[0]
    assert after < before == pytest.approx(exported_loss(source, "before"), rel=1e-5)
    assert after == pytest.approx(exported_loss(trainer.save(tmp_path / "tuned"), "after"), 1e-5)


def test_eight_steps_match_riftco():
    batch, expected = recorded(DENSE)
    trainer = Trainer(DENSE, learning_rate=1e-3)
    losses = [trainer.step(*batch) for _ in range(8)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ],
)
def test_gradients_match_transformers_with_some_targets_ignored(family, settings, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 30, "hidden_size": 24, "intermediate_size": 17, "head_dim": 10}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes, **counts, **settings)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(tmp_path)
    ids, targets = torch.randint(30, (2, 3, 9))
    targets[0, :4] = targets[2] = -100
    expected = torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten())
    expected.backward()

    loss, gradients = Trainer(tmp_path).gradients(ids, targets)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients, {name: p.grad.numpy() for name, p in model.named_parameters()}, 1e-4)


def test_only_the_tensors_that_match_are_trained(tmp_path):
    batch, expected = recorded(LOOPED)
    trainer = Trainer(LOOPED, trainable=["*gate_projections*", "model.norm.weight"])
    wanted = {n: g for n, g in expected.items() if "gate_proje" in n or n == "model.norm.weight"}
    assert_close(trainer.gradients(*batch)[1], wanted, 1e-4)

    before = weights_of(trainer, tmp_path / "before")
    trainer.step(*batch)
    after = weights_of(trainer, tmp_path / "after")
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved == {name for name in before if "loop_gate" in name} | {"final_norm.scale"}


def test_the_graph_is_standard_onnx_and_does_no_work_for_frozen_weights():
    spec = replace(SPEC, loop_count=2, loop_window=3)
    weights = random_weights(spec.decoder(), 0, np.dtype(np.float32))

    def products(trained):
        model = training_graph(spec.decoder(), weights, trained)
        onnx.checker.check_model(ir.to_proto(model))
        assert {node.domain for node in model.graph} == {""}
        return sum(node.op_type in ("Gemm", "MatMul") for node in model.graph)

    projections, attentions = 2 * 7 + 1, 3
    # An attention has two products forward and four backward, and works out its scores again.
    assert products(list(weights)) == 3 * projections + 7 * attentions
    # After the gate come the output projection, the feed-forward's three, and the head.
    assert products(["blocks.0.loop_gate.bias"]) == projections + 2 * attentions + 5


def test_padding_on_the_right_changes_nothing_and_results_are_the_callers_own(small):
    loss, gradients = small.gradients([[3, 4, 5]], [[4, 5, 6]])
    small.gradients([[1], [2]], [[7], [8]])
    padded_loss, padded = small.gradients([[3, 4, 5, 0, 0]], [[4, 5, 6, -100, -100]])
    assert padded_loss == pytest.approx(loss, rel=1e-6)
    assert_close(padded, gradients, 1e-5)
    assert not any(np.shares_memory(padded[name], gradients[name]) for name in gradients)


def test_a_spec_with_random_weights_learns_a_sequence_at_a_rate_that_can_change():
    trainer = Trainer(replace(SPEC, loop_count=3, loop_window=2), 0, random_weights=1)
    batch = [[1, 2, 3, 1, 2, 4]], [[2, 3, 1, 2, 4, 5]]
    assert trainer.step(*batch) == trainer.step(*batch) > 2
    trainer.learning_rate = 0.02
    assert [trainer.step(*batch) for _ in range(60)][-1] < 0.05


def test_a_step_whose_loss_is_not_finite_raises_and_leaves_no_trace(tmp_path):
    source = Trainer(SPEC, random_weights=0).save(tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    # Only token 19 has anything in channel 0, where the values overflow.
    weights["token_embedding.weight"][:, 0] = np.arange(20) == 19
    weights["blocks.0.attention.value.weight"][:, 0] = 3e38
    save_file(weights, source / "model.safetensors")
    upset, calm = (Trainer(source, trainable="*feed_forward*") for _ in range(2))

    with pytest.raises(LoweringError, match="the loss is nan"):
        upset.step([[19, 2]], [[2, 3]])
    assert upset.step([[1, 2]], [[2, 3]]) == calm.step([[1, 2]], [[2, 3]])
    assert_close(weights_of(upset, tmp_path / "upset"), weights_of(calm, tmp_path / "calm"), 0)


@pytest.mark.parametrize(
    ("ids", "targets", "message"),
    [
        ([[1, 2]], [[-100, -100]], "every target is ignored"),
        ([[1, 20]], [[1, 2]], "token id 20 is outside the vocabulary of 20"),
        ([[1, -100]], [[1, 2]], "token id -100 is outside"),
        ([[1, 2]], [[1, 20]], "target 20 is outside the vocabulary of 20"),
        ([[1, 2]], [[1, -1]], "target -1 is outside"),
        ([[1, 2]], [[1]], r"ids are \[1, 2\], but targets are \[1, 1\]"),
        ([[1, 2], [1]], [[1, 2], [1]], "the rows of ids differ in length"),
        ([1, 2], [1, 2], r"ids must be .* \[batch, tokens\]"),
        ([[]], [[]], "at least one token"),
        ([[1, 2]], [[1.0, 2.0]], "targets must be whole numbers"),
        ("text", None, "ids must be whole numbers"),
        ([[1] * 17], [[1] * 17], "17 tokens do not fit the context of 16"),
    ],
)
def test_a_bad_batch_is_refused(small, ids, targets, message):
    with pytest.raises(LoweringError, match=message):
        small.step(ids, targets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["*norm*", "gate"]}, "'gate' matches no tensor"),
        ({"trainable": []}, "is not a pattern"),
        ({"trainable": 3}, "is not a pattern"),
        ({"learning_rate": -1}, r"learning_rate \(-1\)"),
        ({"learning_rate": float("nan")}, r"learning_rate \(nan\)"),
        ({"learning_rate": "1e-3"}, "learning_rate"),
        ({"threads": 0}, r"threads \(0\)"),
        ({"random_weights": None}, "has no weights"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(LoweringError, match=message):
        Trainer(SPEC, **{"random_weights": 0} | options)


def test_a_model_that_cannot_fit_is_refused_before_anything_is_allocated():
    huge = replace(SPEC, model_width=60_000, feed_forward_width=200_000, block_count=10)
    with pytest.raises(LoweringError, match="GB of memory"):
        Trainer(replace(huge, head_width=64), random_weights=0)


def test_the_default_rate_tunes_a_trained_model_without_spoiling_it(smol):
    tokenizer = Tokenizer.from_file(f"{smol}/tokenizer.json")
    code, other = (
        np.array([tokenizer.encode(t).ids[:64]]) for t in (inspect.getsource(json), PASSAGE)
    )
    trainer = Trainer(smol, trainable="model.layers.*")
    before = trainer.gradients(other[:, :-1], other[:, 1:])[0]
    losses = [trainer.step(code[:, :-1], code[:, 1:]) for _ in range(4)]
    assert losses[-1] < losses[0] - 0.3
    assert trainer.gradients(other[:, :-1], other[:, 1:])[0] < before + 0.05
    assert Trainer(PARITY / "riftco-small", random_weights=0).learning_rate == 1e-3
