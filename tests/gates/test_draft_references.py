"""The draft references of tests/support, against transformers' MTP layer and a cached EAGLE3 loop."""

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama

from ascend_zoo.gates.reference.assembly import skeleton
from tests.support.drafts import eagle3_logits, mtp_logits
from tests.support.miniatures import miniature, reference
from tests.support.reference import renamed

TOKENS = torch.randint(512, (90,), generator=torch.Generator().manual_seed(0)).tolist()
DRAFTS = [7, 300]
SMALL = {"hidden_size": 256, "q_lora_rank": 128}
DEEPSEEK = {
    **{f"model.layers.2.{part}.": f"{part}." for part in ("enorm", "hnorm", "eh_proj")},
    "model.layers.2.shared_head.norm.": "post_norm.",
    "model.layers.2.shared_head.head.": "head.",
    "model.layers.2.embed_tokens.": "embedding.",
    "model.layers.2.": "mtp_block.",
}
QWEN = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": "post_norm.",
    "mtp.layers.0.": "mtp_block.",
    "lm_head.": "head.",
    "model.embed_tokens.": "embedding.",
}
MTP = [("deepseek_v3", SMALL, DEEPSEEK), ("deepseek_v3_2", SMALL, DEEPSEEK), ("qwen3_next", {}, QWEN)]


def future(queries, keys):
    return torch.full((1, 1, queries, keys), -torch.inf).triu(keys - queries + 1)


def mask_for(model, ids):
    """The mask that transformers gives the last layer. Its form depends on the family and the release."""
    seen = {}
    with model.layers[-1].register_forward_pre_hook(lambda *call: seen.update(call[2]), with_kwargs=True):
        model(ids)
    return seen["attention_mask"]


@pytest.mark.parametrize(("name", "overrides", "names"), MTP)
@torch.no_grad()
def test_mtp_matches_transformers_layer_at_every_depth(name, overrides, names):
    folder = miniature(name, **overrides)
    target = reference(folder).model().model
    tensors = {
        key: t.float() for key, t in renamed(reference(folder).stored, names | {"": None}).tensors.items()
    }
    head, embedding = tensors.pop("head.weight"), tensors.pop("embedding.weight")
    block = skeleton(reference(folder).config).model.layers[-1]
    layer = MtpLayer(target.config, lambda *_: block, type(target.norm), 0)
    layer.load_state_dict(tensors, assign=True)

    states, expected = target(torch.tensor([TOKENS[:-1]])).last_hidden_state, []
    for depth in range(1 + len(DRAFTS)):
        ids = torch.tensor([TOKENS[1:] + DRAFTS[:depth]])
        positions = 1 + torch.arange(ids.shape[1])[None]
        rope, mask = target.rotary_emb(states, positions), mask_for(target, ids)
        last = layer(embedding[ids], states, rope, mask, positions, None)[:, -1:]
        states = torch.cat([states, last], 1)
        expected.append(head @ last[0, 0])
    torch.testing.assert_close(mtp_logits(folder, TOKENS, DRAFTS), torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "overrides"), [case[:2] for case in MTP])
def test_an_int8_mtp_layer_in_bf16_follows_the_float_one(name, overrides):
    exact = mtp_logits(miniature(name, **overrides), TOKENS[:50], DRAFTS)
    rounded = mtp_logits(miniature(name, "w8a8", **overrides), TOKENS[:50], DRAFTS, torch.bfloat16)
    assert 0.95 < F.cosine_similarity(exact, rounded).median() < 1


@pytest.mark.parametrize("name", ["llama", "qwen"])
@torch.no_grad()
def test_eagle3_matches_a_loop_with_a_cache(name):
    folders = miniature(name, num_hidden_layers=8), miniature(f"{name}_eagle3")
    target, draft = reference(folders[0]).model().model, reference(folders[1])
    w = {
        key.removeprefix("midlayer.").removesuffix(".weight"): t.float()
        for key, t in draft.stored.tensors.items()
    }
    config = skeleton(draft.config).config
    entering = []
    hooks = [
        target.layers[i].register_forward_pre_hook(lambda _, x: entering.append(x[0])) for i in (2, 4, 5)
    ]
    target(torch.tensor([TOKENS[:-1]]))
    for hook in hooks:
        hook.remove()

    def norm(x, key):
        return F.rms_norm(x, x.shape[-1:], w[key], config.rms_norm_eps)

    state, cache, expected = torch.cat(entering, -1) @ w["fc"].T, DynamicCache(), []
    for ids in [TOKENS[1:], *([token] for token in DRAFTS)]:
        x = torch.cat(
            [norm(target.embed_tokens(torch.tensor([ids])), "input_layernorm"), norm(state, "hidden_norm")],
            -1,
        )
        q, k, v = (
            (x @ w[f"self_attn.{p}_proj"].T).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            for p in "qkv"
        )
        positions = cache.get_seq_length() + torch.arange(len(ids))[None]
        q, k = llama.apply_rotary_pos_emb(q, k, *llama.LlamaRotaryEmbedding(config)(x, positions))
        k, v = cache.update(k, v, 0)
        mixed = F.scaled_dot_product_attention(q, k, v, future(len(ids), k.shape[2]), enable_gqa=True)
        state = (state + mixed.transpose(1, 2).flatten(2) @ w["self_attn.o_proj"].T)[:, -1:]
        x = norm(state, "post_attention_layernorm")
        state = state + (F.silu(x @ w["mlp.gate_proj"].T) * (x @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T
        expected.append(w["lm_head"] @ norm(state, "norm")[0, 0])

    logits, kept = eagle3_logits(*folders, TOKENS, DRAFTS), draft.stored.tensors["t2d"]
    torch.testing.assert_close(logits[:, kept], torch.stack(expected), atol=1e-3, rtol=0)
    assert logits[:, ~kept].isneginf().sum() == 3 * (512 - 384)
