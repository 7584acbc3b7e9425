"""What a Spec and its weights mean, in plain numpy, so that readers are tested on their own."""

import numpy as np

from lowering.rope import rotary_frequencies


def logits(spec, weights, ids):
    values = {name: weight.whole().astype(np.float64) for name, weight in weights.items()}
    positions, width = np.arange(len(ids)), spec.width_per_head
    distance = positions[:, None] - positions
    frequencies, amplitude = rotary_frequencies(width, spec.rope_theta, spec.rope_scaling)
    turn = amplitude * np.exp(1j * positions[:, None, None] * frequencies)

    def linear(x, name):
        return x @ values[f"{name}.weight"].T + values.get(f"{name}.bias", 0)

    def norm(x, name):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + spec.rms_norm_epsilon) * values[f"{name}.scale"]

    def heads(x, name):
        return linear(x, name).reshape(len(ids), -1, width)

    def rotated_heads(x, name):
        x = norm(heads(x, name), f"{name}_norm") if spec.query_key_norm else heads(x, name)
        pairs = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * turn
        return np.concatenate([pairs.real, pairs.imag], -1)

    def attend(query, key, value, window):
        key, value = (x.repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = np.einsum("qhc,khc->hqk", query, key) / np.sqrt(width)
        shares = np.exp(scores) * ((distance >= 0) & (distance < (window or len(ids))))
        return np.einsum("hqk,khc->qhc", shares / shares.sum(-1, keepdims=True), value)

    x, first_loop = values["token_embedding.weight"][ids], {}
    for loop in range(spec.loop_count):
        for block in range(spec.block_count):
            at = f"blocks.{block}"
            normed = norm(x, f"{at}.attention_norm")
            query = rotated_heads(normed, f"{at}.attention.query")
            key = rotated_heads(normed, f"{at}.attention.key")
            value = heads(normed, f"{at}.attention.value")
            mixed = attend(query, key, value, spec.window(loop, block))
            if loop == 0:
                first_loop[block] = key, value
            else:
                score = (query * values[f"{at}.loop_gate.weight"]).sum(-1)
                gate = 1 / (1 + np.exp(-score - values[f"{at}.loop_gate.bias"]))[..., None]
                mixed = gate * attend(query, *first_loop[block], None) + (1 - gate) * mixed
            x = x + linear(mixed.reshape(len(ids), -1), f"{at}.attention.output")
            normed = norm(x, f"{at}.feed_forward_norm")
            gate, up = (linear(normed, f"{at}.feed_forward.{name}") for name in ("gate", "up"))
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.feed_forward.down")
    head = "token_embedding" if spec.tied_embeddings else "language_model_head"
    return linear(norm(x, "final_norm"), head)
