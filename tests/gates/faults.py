"""Faults of the kinds that engines really have. Each spoils a loaded engine, given pytest's monkeypatch."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from ascend_zoo.layers import Linear, MoE, Rope, Router, RowLinear
from ascend_zoo.layers.attention.recurrent import GatedDeltaRule
from ascend_zoo.layers.norm import Norm
from ascend_zoo.models.deepseek_v2.mla import LatentAttention
from ascend_zoo.models.deepseek_v3_2.model import LightningIndexer
from ascend_zoo.runtime.device import CpuGraph, Graph
from ascend_zoo.runtime.heads.sampler import Sampler
from ascend_zoo.runtime.inputs.batches import Batches, Lengths
from tests.support.gated import Gated, Replicas, run_parity, small
from tests.support.paths import FIXTURES

# The miniatures that have each part of a model.
SPARSE = ("deepseek_v3_2", "glm5")
LATENT = (*SPARSE, "deepseek_v3", "deepseek_v2")
GROUPED = ("llama", "qwen", "qwen2", "qwen3_moe", "qwen3_next")
YARN = GROUPS = ("deepseek_v3_2", "deepseek_v3", "deepseek_v2")
ROUTED = (*LATENT, "qwen3_moe", "qwen3_next")
EVERY = (*LATENT, *GROUPED)
FORMS = ("bf16", "w8a8", "fp8")


class Fault(NamedTuple):
    seed: Callable
    models: list[str]  # each that it applies to: a miniature and its form, or a ModelSlim fixture
    speculation: str | None = None
    ranks: int = 1  # of tensor parallelism


FAULTS = {}


def fault(name, miniatures, forms=FORMS, **settings):
    def register(seed):
        models = [f"{miniature} {form}".strip() for miniature in miniatures for form in forms]
        FAULTS[name] = Fault(seed, models, **settings)
        return seed

    return register


def but(miniatures, *others):
    return [name for name in miniatures if name not in others]


def layers(gated, kind, within=""):
    found = [layer for name, layer in gated.model.find(kind).items() if within in name]
    assert found
    return found


def setting(kind, attribute, change, within=""):
    def seed(gated, patch):
        for layer in layers(gated, kind, within):
            patch.setattr(layer, attribute, change(getattr(layer, attribute)))

    return seed


def wrap(patch, owner, name, change):
    """`change` gets the method's result, then its arguments."""
    method = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: change(method(*given, **named), *given, **named))


fault("indexer RoPE in the other order", SPARSE)(setting(LightningIndexer, "interleaved", operator.not_))
fault("indexer RoPE in the other order in one layer", SPARSE)(
    setting(LightningIndexer, "interleaved", operator.not_, "layers.1")
)
fault("index_topk ignored", SPARSE)(setting(LightningIndexer, "index_topk", lambda _: 512))
fault("routing scale lost", LATENT)(setting(Router, "scale", lambda _: 1.0))
fault("routing bias lost", but(LATENT, "deepseek_v2"))(
    setting(Router, "e_score_correction_bias", torch.zeros_like)
)
fault("expert groups ignored", GROUPS)(setting(Router, "keep_groups", lambda _: 4))
fault("routing weights not normalised", ["qwen3_moe", "qwen3_next"])(
    setting(Router, "normalize", lambda _: False)
)
fault("YaRN softmax scale lost", YARN)(setting(LatentAttention, "scale", lambda _: 192**-0.5))
fault("rotary table ends at position 64", EVERY)(
    setting(Rope, "table", lambda table: table[torch.arange(len(table)).clamp(max=63)])
)
fault("norm bias dropped", ["qwen3_moe-w8a8"], [""])(setting(Norm, "bias", lambda _: None))
fault("dt_bias lost in one layer", ["qwen3_next"])(
    setting(GatedDeltaRule, "dt_bias", torch.zeros_like, "layers.2")
)
fault("final norm's weight not loaded", EVERY)(setting(Norm, "weight", torch.ones_like, "model.norm"))


@fault("indexer head weights negated", SPARSE)
def negated_weights(gated, patch):
    for indexer in layers(gated, LightningIndexer):
        wrap(patch, indexer.wk_weights, "parts", lambda parts, _: (parts[0], -parts[1]))


@fault("shared expert counted twice", but(ROUTED, "qwen3_moe"))
def shared_twice(gated, patch):
    for layer in layers(gated, MoE):
        wrap(patch, layer, "shared", lambda shared, *_: 2 * shared)


@fault("one expert silent in one layer", ROUTED)
def silent_expert(gated, patch):
    (router,) = layers(gated, Router, "layers.1")
    # A routing bias may keep an expert from ever being chosen. The one of middling bias gets its share.
    silent = (
        5
        if router.e_score_correction_bias is None
        else int(router.e_score_correction_bias.argsort()[len(router.e_score_correction_bias) // 2])
    )
    wrap(patch, router, "forward", lambda routed, *_: (routed[0] * (routed[1] != silent), routed[1]))


@fault("Llama 3 frequency scaling lost", ["llama"])
def unscaled_frequencies(gated, patch):
    angles = torch.arange(1024)[:, None] * 10000 ** -(torch.arange(0, 64, 2) / 64)
    patch.setattr(gated.model.model.rope, "table", torch.cat([angles.cos(), angles.sin()], -1).bfloat16())


@fault("quant_bias added twice in o_proj", but(EVERY, "qwen3_next"), ["w8a8"])
def quant_bias_twice(gated, patch):
    for layer in layers(gated, Linear, "o_proj"):
        patch.setattr(layer.method, "bias", 2 * layer.method.bias)


@fault("QKV bias dropped", ["qwen2"], ["bf16", "fp8"])  # W8A8 folds it into quant_bias
def no_qkv_bias(gated, patch):
    for layer in layers(gated, Linear, "qkv"):
        patch.setattr(layer.method, "bias", None)


@fault("query and key norms swapped", ["qwen", "qwen3_moe", "qwen3_next"])
def swapped_norms(gated, patch):
    """Before a rotation the two do not commute."""
    for q_norm, k_norm in zip(layers(gated, Norm, "q_norm"), layers(gated, Norm, "k_norm"), strict=True):
        q_norm.weight, k_norm.weight = k_norm.weight, q_norm.weight


@fault("padding rows write to stale slots", EVERY)
def stale_slots(gated, patch):
    buffer = torch.zeros(512, dtype=torch.long)

    def keep_old(slots, batches, *_):
        real = slots < batches.first_padding_slot
        old = buffer[: len(slots)]
        old[real] = slots[real]
        unused = (old > 0) & ~torch.isin(old, slots[real]) & (old[:, None] == old).triu().sum(0).eq(1)
        return torch.where(real | unused, old, slots)

    wrap(patch, Batches, "slot_mapping", keep_old)
    patch.setattr(CpuGraph, "replay", Graph.replay)  # a recording cannot hold shapes that depend on values


@fault("a block's first token is not cached", EVERY)
def lost_at_edge(gated, patch):
    def misplace(slots, batches, rows, positions):
        lost = (positions % 128 == 0) & (positions > 0)
        spare = torch.arange(len(slots)) if len(slots) <= 6 else lost.cumsum(0)
        return torch.where(lost, batches.first_padding_slot + spare, slots)

    wrap(patch, Batches, "slot_mapping", misplace)


def shorten_decodes(patch, change):
    def shorten(read, lengths, *_, **__):
        decodes = [max(change(length), 1) for length in read.kv_lengths[: lengths.num_decodes]]
        return read._replace(kv_lengths=decodes + read.kv_lengths[lengths.num_decodes :])

    wrap(patch, Lengths, "at", shorten)


@fault("a decode misses its newest key", but(EVERY, *SPARSE))  # sparse attention reads no host lengths
def short_lengths(gated, patch):
    shorten_decodes(patch, lambda length: length - 1)


@fault("state not rolled back after a rejected draft", ["qwen3_next"], speculation="ngram")
def no_rollback(gated, patch):
    states = gated.engine.runner.states
    accept = states.accept
    patch.setattr(states, "accept", lambda inputs, accepted: accept(inputs, inputs.num_drafts))


@fault("state not restored on a prefix hit", ["qwen3_next"])
def zero_state_on_hits(gated, patch):
    states = gated.engine.runner.states

    def clear(_, schedule):
        arrived = {arrival.id for arrival in schedule.new_requests}
        for work in (work for work in schedule.scheduled if work.id in arrived and work.start):
            first = states.windows[states.requests.by_id[work.id].req_index, :, 0]
            states.copy(torch.zeros_like(first), first)

    wrap(patch, states, "update", clear)


@fault("greedy sampling reads half the vocabulary", EVERY)
def one_shard(gated, patch):
    def choose(tokens, _, logits, inputs, positions, pick):
        return logits[..., :256].argmax(-1) if pick == "greedy" else tokens

    wrap(patch, Sampler, "__call__", choose)


@fault("one all-reduce dropped", EVERY, ranks=2)
def dropped_all_reduce(gated, patch):
    patch.setattr(layers(gated, RowLinear, "o_proj")[-1], "reduce", False)


@fault("two ranks' shards of one layer swapped", EVERY, ranks=2)
def swapped_shards(gated, patch):
    layer = layers(gated, RowLinear, "o_proj")[-1]
    other = Gated(
        gated.folder, mesh=replace(gated.mesh, tp=replace(gated.mesh.tp, rank=1 - layer.ranks.rank))
    )
    patch.setattr(layer, "method", layers(other, RowLinear, "o_proj")[-1].method)


@fault("one replica's stale weights in one layer", EVERY)
def stale_replica(gated, patch):
    """Returns the engine to judge: the second of two replicas has one projection of another checkpoint."""
    stale, older = Gated(gated.folder), Gated(small(*gated.folder.name.split("-"), seed=100))
    layers(stale, RowLinear, "o_proj")[-1].method = layers(older, RowLinear, "o_proj")[-1].method
    return Replicas(gated, stale)


def run_with(name, model):
    """The checks of a model's gate, on an engine with this fault."""
    return run_on_rank(None, None, name, FIXTURES / model if "-" in model else small(*model.split()))


def run_on_rank(mesh, device, name, folder):
    gated = Gated(folder, FAULTS[name].speculation, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch:
        return run_parity(folder, FAULTS[name].seed(gated, patch) or gated)
