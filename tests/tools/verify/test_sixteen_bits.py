"""The CPU provider skips most of a GPU's 16-bit rounding, so torch stands in for the run."""

import dataclasses

import onnx_ir as ir
import pytest

import lowering
from lowering.tools.verify import verification
from lowering.tools.verify.stored import stored_weights
from lowering.tools.verify.summary import summary
from lowering.tools.verify.tracing import EMBEDDED, LOGITS, TRIMMED_LOGITS

torch = pytest.importorskip("torch")

TYPES = {"bf16": torch.bfloat16} | dict.fromkeys(["fp16", "int8", "int4"], torch.float16)


@pytest.fixture
def verify_on(monkeypatch):
    """Verifies an export whose run is `forward(ids)`: the embedding, each block, the logits."""

    def verify(forward, out, source, **options):
        def run_export(folder, provider, threads, model, places, probe, store):
            ids = probe.prompt + probe.prompt[: probe.steps]
            names = [EMBEDDED, *(place.output for place in places), LOGITS]
            with torch.no_grad():
                for name, rows in zip(names, forward(torch.tensor(ids)), strict=True):
                    store.append(name, rows.float().numpy())
            store.append(TRIMMED_LOGITS, store.read(LOGITS)[len(probe.prompt) - 1 :])
            return [*ids[len(probe.prompt) :], 0]

        monkeypatch.setattr(verification, "run_export", run_export)
        return verification.verify(out, source, threads=1, **options)

    return verify


def product_by_lanes(x, matrix):
    """As CUDA's one-row MatMulNBits: 32 lanes, each with 8 running sums in float16."""
    spare = -x.shape[1] % 256
    x, matrix = (
        torch.nn.functional.pad(t, (0, spare)).unflatten(1, (-1, 32, 8)) for t in (x, matrix)
    )
    sums = torch.zeros(len(x), len(matrix), 32, 8, dtype=x.dtype)
    for turn in range(x.shape[1]):
        sums = torch.addcmul(sums, x[:, None, turn], matrix[:, turn])
    return sum(sums.unbind(3)).float().sum(2).to(x.dtype)


def looped_forward(out, spec, dtype, swapped=False, by_lanes=False):
    """A looped model on the export's weights, with the result of every operation in `dtype`."""
    stored = stored_weights(out, ir.load(out / "model.onnx").graph, spec.decoder().weight_shapes())
    w = {n: torch.tensor(s.weight.widened().whole()).to(dtype) for n, s in stored.items()}
    width, group = spec.width_per_head, spec.query_head_count // spec.key_value_head_count

    def linear(x, name):
        return product_by_lanes(x, w[f"{name}.weight"]) if by_lanes else x @ w[f"{name}.weight"].T

    def norm(x, name):
        normed = torch.rms_norm(x.float(), x.shape[1:], eps=spec.rms_norm_epsilon)
        return normed.to(dtype) * w[f"{name}.scale"]

    def rotate(x):
        speeds = spec.rope_theta ** (-torch.arange(0, width, 2) / width)
        angles = torch.outer(torch.arange(x.shape[1]), speeds).tile(2)
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], 2)
        return x * angles.cos().to(dtype) + turned * angles.sin().to(dtype)

    def attend(query, key, value, window):
        key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)
        seen = torch.ones(2 * key.shape[1:2], dtype=torch.bool).tril().triu(1 - window)
        scores = query.float() @ key.float().mT / width**0.5
        return scores.where(seen, -torch.inf).softmax(2).to(dtype) @ value

    def forward(ids):
        yield (x := w["token_embedding.weight"][ids])
        first = {}
        for b in [f"blocks.{block}" for block in range(spec.block_count)] * spec.loop_count:
            normed = norm(x, f"{b}.attention_norm")
            query, key, value = (
                linear(normed, f"{b}.attention.{part}").unflatten(1, (-1, width)).transpose(0, 1)
                for part in ("query", "key", "value")
            )
            query, own = rotate(query), (rotate(key), value)
            mixed = attend(query, *first.setdefault(b, own), len(ids))
            if first[b] is not own:
                logit = query @ w[f"{b}.loop_gate.weight"][..., None]
                gate = (logit + w[f"{b}.loop_gate.bias"][:, None, None]).sigmoid()
                gate = 1 - gate if swapped else gate
                mixed = gate * mixed + (1 - gate) * attend(query, *own, spec.loop_window)
            x = x + linear(mixed.transpose(0, 1).flatten(1), f"{b}.attention.output")
            normed = norm(x, f"{b}.feed_forward_norm")
            gate, up = (linear(normed, f"{b}.feed_forward.{part}") for part in ("gate", "up"))
            yield (x := x + linear(gate * gate.sigmoid() * up, f"{b}.feed_forward.down"))
        yield linear(norm(x, "final_norm"), "language_model_head")

    return forward


@pytest.mark.parametrize("precision", TYPES)
def test_a_true_run_passes(precision, looped, looped_source, exported, verify_on):
    out = exported(looped_source, "cuda", precision)
    report = verify_on(looped_forward(out, looped.spec, TYPES[precision]), out, looped_source)
    assert report.passed, summary(report)
    assert report.coverage.windows[0].resolved == 2


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(
    ("changes", "swapped", "place"),
    [
        ({"loop_window": 9}, False, (1, 0)),
        ({"loop_window": 7}, False, (1, 0)),
        ({"rope_theta": 20000.0}, False, (0, 0)),
        ({}, True, (1, 0)),
    ],
    ids=["window too long", "window too short", "wrong theta", "swapped branches"],
)
def test_a_planted_fault_is_found_in_its_block(
    changes, swapped, place, precision, looped, looped_source, exported, verify_on
):
    out, spec = exported(looped_source, "cuda", precision), looped.changed(**changes).spec
    forward = looped_forward(out, spec, TYPES[precision], swapped)
    assert verify_on(forward, out, looped_source, tokens=40).first_wrong == place


@pytest.mark.parametrize(
    ("target", "precision", "dtype"),
    [
        ("cuda", "fp32", torch.float16),
        ("cuda", "fp16", torch.bfloat16),
        ("cpu", "bf16", torch.bfloat16),
    ],
)
def test_a_run_in_fewer_bits_than_the_export_may_use_fails(
    target, precision, dtype, looped, looped_source, exported, verify_on
):
    out = exported(looped_source, target, precision)
    report = verify_on(looped_forward(out, looped.spec, dtype), out, looped_source, tokens=40)
    assert (0, 1) in [fault.place for fault in report.faults]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_channel_far_larger_than_the_rest_passes(precision, looped, tmp_path, verify_on):
    table = looped.arrays["token_embedding.weight"].copy()
    table[::7, 5] = 3000
    source = looped.changed({"token_embedding.weight": table}).save(tmp_path / "source")
    out = lowering.export(source, tmp_path / "out", "cuda", precision)
    report = verify_on(looped_forward(out, looped.spec, TYPES[precision]), out, source)
    assert report.passed, summary(report)


def test_long_sums_in_float16_pass_at_int4(looped, tmp_path, verify_on):
    """The feed-forward is as wide as the 40B model's."""
    sizes = {"model_width": 32, "query_head_count": 2, "feed_forward_width": 27648}
    spec = dataclasses.replace(looped.spec, **sizes, block_count=1, maximum_context=8)
    spec = dataclasses.replace(spec, loop_window=4)
    out = lowering.export(spec, tmp_path / "out", "cuda", "int4", random_weights=0)
    forward = looped_forward(out, spec, torch.float16, by_lanes=True)
    report = verify_on(forward, out, spec, random_weights=0)
    assert report.passed, summary(report)


@pytest.mark.parametrize("change", [-1, 0, 1])
def test_the_published_window_is_measured_to_the_token_in_bfloat16(
    change, make_model, tmp_path, verify_on
):
    spec = make_model(loop_window=64).spec
    out = lowering.export(spec, tmp_path / "out", "cuda", "bf16", random_weights=0)
    run_as = dataclasses.replace(spec, loop_window=64 + change)
    report = verify_on(looped_forward(out, run_as, torch.bfloat16), out, spec, random_weights=0)
    if change:
        assert any(f"window of {64 + change}," in fault.message for fault in report.faults)
    else:
        assert report.passed, summary(report)
        assert report.coverage.windows[0].resolved == 2


def transformers_forward(folder, dtype, **changes):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **changes)
    outputs = []
    for module in [model.model.embed_tokens, *model.model.layers, model.lm_head]:
        module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0]))

    def forward(ids):
        model(ids[None])
        return outputs

    return forward


def test_a_trained_model_passes_in_bfloat16(smol, exported, verify_on):
    """Its first token has channels of tens of thousands, which swallow what a block adds."""
    forward = transformers_forward(smol, torch.bfloat16)
    report = verify_on(forward, exported(smol, "cuda"), smol, tokens=16)
    assert report.passed, summary(report)
