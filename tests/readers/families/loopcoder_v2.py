"""LoopCoder-V2 in plain torch, a token at a time, as the publisher's vLLM fork decodes it."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional


def save_random(folder, config):
    """Write a checkpoint, and give its tensors."""
    width, hidden, heads = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    keys, on_stream = (
        config["num_key_value_heads"] * config["head_dim"],
        config["plt_gate_use_hidden_states"],
    )
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (width, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, width),
        "self_attn.plt_gate.weight": (heads, width if on_stream else config["head_dim"]),
        "self_attn.plt_gate.bias": (heads,),
        **({"self_attn.plt_gate.gate_norm.weight": (width,)} if on_stream else {}),
        "mlp.gate_proj.weight": (hidden, width),
        "mlp.up_proj.weight": (hidden, width),
        "mlp.down_proj.weight": (width, hidden),
    }
    table = config["vocab_size"], width
    shapes = {
        "model.embed_tokens.weight": table,
        "model.norm.weight": (width,),
        "lm_head.weight": table,
    }
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {
        n: torch.randn(s) * (0.7 if len(s) == 1 else 1.5 / s[1] ** 0.5) for n, s in shapes.items()
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def logits(config, tensors, ids):
    loops, rows, caches = config["plt_num_loops"], [], {}
    saved = [torch.zeros(config["hidden_size"])] * loops
    for position, token in enumerate(ids):
        embedded, results = tensors["model.embed_tokens.weight"][token], []
        for loop in range(loops):
            x = embedded
            if loop:
                x = config["plt_emb_scale"] * x + config["plt_hidden_scale"] * saved[loop - 1]
            for layer in range(config["num_hidden_layers"]):
                own = {n.split(".", 3)[3]: t for n, t in tensors.items() if f"layers.{layer}." in n}
                x = _layer(config, own, x, position, loop, caches.setdefault(layer, {}))
            if config["plt_normalize_per_loop"] or loop == loops - 1:
                x = _norm(x, tensors["model.norm.weight"])
            results.append(x)
        saved = results
        rows.append(tensors["lm_head.weight"] @ x)
    return torch.stack(rows)


def _layer(config, w, x, position, loop, caches):
    normed, head_width = _norm(x, w["input_layernorm.weight"]), config["head_dim"]
    q, k, v = ((w[f"self_attn.{n}_proj.weight"] @ normed).view(-1, head_width) for n in "qkv")
    speeds = config["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
    turn = torch.polar(torch.ones(len(speeds)), position * speeds)
    q, k = (torch.complex(*one.chunk(2, dim=1)) * turn for one in (q, k))
    q, k = (torch.cat([one.real, one.imag], dim=1) for one in (q, k))
    caches.setdefault(loop, []).append((k, v))
    mixed = _attend(q, caches[0])
    if loop:
        if config["plt_gate_use_hidden_states"]:
            dots = w["self_attn.plt_gate.weight"] @ _norm(
                x, w["self_attn.plt_gate.gate_norm.weight"]
            )
        else:
            dots = (w["self_attn.plt_gate.weight"] * q).sum(dim=1)
        gate = torch.sigmoid(dots + w["self_attn.plt_gate.bias"])[:, None]
        nearby = _attend(q, caches[loop][-config["plt_window_size"][0] - 1 :])
        mixed = gate * mixed + (1 - gate) * nearby
    x = x + w["self_attn.o_proj.weight"] @ mixed.flatten()
    normed = _norm(x, w["post_attention_layernorm.weight"])
    opened = functional.silu(w["mlp.gate_proj.weight"] @ normed) * (
        w["mlp.up_proj.weight"] @ normed
    )
    return x + w["mlp.down_proj.weight"] @ opened


def _attend(query, cache):
    keys, values = (torch.stack(half, dim=1) for half in zip(*cache, strict=True))
    return functional.scaled_dot_product_attention(query[:, None], keys, values, enable_gqa=True)[
        :, 0
    ]


def _norm(x, scale):
    return functional.rms_norm(x, scale.shape, scale, 1e-5)
