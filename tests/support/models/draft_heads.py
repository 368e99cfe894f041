"""Tiny draft heads under their published names, and other implementations of them.

An oracle takes a base model, a text and the head's guesses after it. Row n of its result has the head's logprobs for
the token after guess n - 1, over the base's vocabulary.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, DynamicCache, LlamaModel
from transformers.modeling_layers import MtpModel

from tests.support.models.experts import edit_weights

SHARP = 4.0  # scales a head's last norm, as the odds of a random head are too low to be drafted from
QWEN_PARTS = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"


def random(*shape):
    return torch.randn(shape) * shape[1] ** -0.5 if len(shape) > 1 else 1 + 0.2 * torch.randn(shape)


def add_mtp(folder):
    """Its layer has the values of the model's last, shuffled."""
    config = AutoConfig.from_pretrained(folder)
    hidden, last = config.hidden_size, f"model.layers.{config.num_hidden_layers - 1}."
    at, offset = f"model.layers.{config.num_hidden_layers}.", int(config.model_type.startswith("qwen"))
    parts = QWEN_PARTS if offset else [at + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    torch.manual_seed(1)

    def add(tensors):
        layer = {name.removeprefix(last): x for name, x in tensors.items() if name.startswith(last)}
        for name, x in layer.items():
            tensors[("mtp.layers.0." if offset else at) + name] = x.flatten()[torch.randperm(x.numel())].view_as(x)
        values = *(random(hidden) * scale - offset for scale in (1, 1, SHARP)), random(hidden, 2 * hidden)
        return tensors | {f"{name}.weight": x.to(config.dtype) for name, x in zip(parts, values, strict=True)}

    return edit_weights(folder, add)


def mtp_oracle(base):
    """transformers' own, which it loads from the base's folder."""
    config = base.config
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, ["full_attention"], ["sparse"]
    base._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*", "^mtp.*"]
    head = MtpModel.from_pretrained(base, {"": base.device}).to(base.dtype).eval()

    @torch.no_grad()
    def oracle(model, text, guesses):
        ids = torch.tensor([text + guesses], device=base.device)
        features, rows = model(input_ids=ids[:, : len(text) - 1], output_hidden_states=True).hidden_states[-1], []
        for end in range(len(text), ids.shape[1]):
            positions = torch.arange(1, end, device=base.device)[None]
            found = head.forward_layer(0, features, positions, None, input_ids=ids[:, 1:end])[:, -1:]
            features = torch.cat([features, found], 1)
            rows.append(head.shared_head(found[0, 0]))
        return torch.stack(rows).float().log_softmax(1).cpu()

    return oracle


def make_eagle3(model, folder, vocabulary=100, **overrides):
    """As its authors save one. Its attention has other sizes than the base's, unless `overrides` says so."""
    base = AutoConfig.from_pretrained(model).get_text_config()
    hidden, fields = base.hidden_size, {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": vocabulary}
    fields |= {"hidden_size": hidden, "vocab_size": base.vocab_size, "intermediate_size": 2 * hidden}
    fields |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "rope_theta": 500.0} | overrides
    queries, keys = (fields[f"num_{kind}_heads"] * fields["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"self_attn.q_proj": (queries, 2 * hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {f"self_attn.{name}_proj": (keys, 2 * hidden) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (2 * hidden, hidden) for name in ("gate", "up")}
    shapes |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (hidden,))
    shapes = {f"midlayer.{name}": shape for name, shape in (shapes | {"mlp.down_proj": (hidden, 2 * hidden)}).items()}
    shapes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (vocabulary, hidden)}
    torch.manual_seed(2)
    tensors = {f"{name}.weight": random(*shape).to(base.dtype) for name, shape in shapes.items()}
    tensors["norm.weight"] *= SHARP
    tokens = torch.randperm(base.vocab_size)[:vocabulary].sort().values
    tensors |= {"d2t": tokens - torch.arange(vocabulary), "t2d": torch.isin(torch.arange(base.vocab_size), tokens)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def over_vocabulary(logits, d2t, size):
    wide = logits.new_full((len(logits), size), -torch.inf)
    wide[:, d2t + torch.arange(len(d2t), device=d2t.device)] = logits
    return wide.float().log_softmax(1).cpu()


def eagle3_oracle(folder, layers, dtype=torch.float32, device="cpu"):
    """From transformers' parts of Llama, with its cache. `layers` are those whose inputs it reads."""
    tensors, config = load_file(folder / "model.safetensors", device), AutoConfig.from_pretrained(folder)
    d2t, llama = tensors.pop("d2t"), LlamaModel(config).to(device).eval()
    layer, tensors = llama.layers[0], {name.removesuffix(".weight"): x.to(dtype) for name, x in tensors.items()}
    for name, module in layer.named_modules():
        if f"midlayer.{name}" in tensors:
            module.weight.data = tensors[f"midlayer.{name}"]

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[2:], tensors[name], config.rms_norm_eps)

    @torch.no_grad()
    def oracle(model, text, guesses):
        ids, cache, rows = torch.tensor([text + guesses], device=device), DynamicCache(), []
        states = model(input_ids=ids[:, : len(text) - 1], output_hidden_states=True).hidden_states
        x, table = torch.cat([states[n] for n in layers], 2) @ tensors["fc"].T, model.get_input_embeddings().weight
        for end in range(len(text), ids.shape[1]):
            positions = torch.arange(end - x.shape[1], end, device=device)
            both = torch.cat([layer.input_layernorm(table[ids[:, positions]]), normed(x, "midlayer.hidden_norm")], 2)
            x = x + layer.self_attn(both, llama.rotary_emb(x, positions[None]), None, cache)[0]
            x = (x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]
            rows.append(normed(x, "norm")[0, 0] @ tensors["lm_head"].T)
        return over_vocabulary(torch.stack(rows), d2t, config.vocab_size)

    return oracle


def make_counting(folder, make, **overrides):
    """A model that goes on with the next token id, so that nothing can be guessed from earlier text."""

    def count(tensors):
        table = tensors["model.embed_tokens.weight"].normal_(0, 20)
        return tensors | {"lm_head.weight": table.roll(1, 0) / (len(table[0]) ** 0.5 * 10)}

    return edit_weights(make(folder, **overrides), count)


def add_counting_mtp(model):
    """For such a model of Qwen's: it passes on the token's embedding."""

    def count(tensors):
        fc = tensors["mtp.fc.weight"]
        return tensors | {"mtp.fc.weight": 20 * torch.eye(*fc.shape, dtype=fc.dtype)}

    return edit_weights(add_mtp(model), count)


def make_counting_eagle3(model, folder, **overrides):
    """It counts on by two from the base's input. Only its first guess is right, as its features never change."""
    lm_head = load_file(model / "model.safetensors")["lm_head.weight"].roll(1, 0)

    def count(tensors):
        fc = tensors["fc.weight"]
        return tensors | {"fc.weight": torch.eye(*fc.shape, dtype=fc.dtype), "lm_head.weight": lm_head}

    return edit_weights(make_eagle3(model, folder, len(lm_head), **overrides), count)
