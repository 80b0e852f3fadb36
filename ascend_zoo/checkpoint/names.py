"""Layers, formats and adapters know a tensor by its name in a text-only model, such as Llama or DeepSeek.

Some checkpoints spell the same modules otherwise. Their names are translated as the files are opened.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

Value = TypeVar("Value")
# A model with a vision tower nests its text model in one of two ways.
NESTED = {"model.language_model.": "model.", "language_model.": ""}
# Mixtral's names for the experts, which MiniMax keeps. The first match wins.
MIXTRAL = {
    ".block_sparse_moe.e_score_correction_bias": ".mlp.gate.e_score_correction_bias",
    ".block_sparse_moe": ".mlp",
}
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
EXPERT = re.compile(r"(?<=\d\.)w[123]\b")
# DeepSeek V4's names, made transformers' by each substitution in turn
DEEPSEEK_V4 = {
    r"^(model\.)?(?=(layers|embed|norm|embed_tokens)\.|hc_head)": "model.",
    r"\.(embed|emb\.tok_emb)\.": ".embed_tokens.",
    r"\bhead\.": "lm_head.",
    r"\.hc_head_": ".hc_head.hc_",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn\.": ".mlp.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.attn_sink$": ".sinks",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.compressor\.norm\.": ".compressor.kv_norm.",
    r"\.ape$": ".position_bias",
    r"\.self_attn\.indexer(\.compressor)?\.": ".self_attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"_proj\.scale$": "_proj.weight_scale_inv",
}
ONLY_IN_DEEPSEEK_V4 = re.compile(r"(layers|mtp)\.\d+\.(attn|ffn|hc)[._]|^hc_head_|^(embed|head)\.weight$")
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@cache
def deepseek_v4_template(template: str) -> str:
    for pattern, replacement in DEEPSEEK_V4.items():
        template = re.sub(pattern, replacement, template)
    return template


def deepseek_v4_name(stored: str) -> str:
    """Pro has 145,000 tensors, but only a hundred names once their numbers are taken out."""
    numbers = iter(NUMBER.findall(stored))
    return NUMBER.sub(lambda _: next(numbers), deepseek_v4_template(NUMBER.sub("0", stored)))


def own_name(stored: str) -> str:
    """The name by which layers ask for a stored tensor or module."""
    name = next(
        (new + stored.removeprefix(old) for old, new in NESTED.items() if stored.startswith(old)), stored
    )
    for old, new in MIXTRAL.items():
        if old in name:
            return EXPERT.sub(lambda found: PROJECTIONS[found[0]], name.replace(old, new))
    return name


def with_own_names(stored: Mapping[str, Value]) -> dict[str, Value]:
    """Some of DeepSeek V4's names, such as norm.weight, mean something else in other checkpoints."""
    translate = deepseek_v4_name if any(map(ONLY_IN_DEEPSEEK_V4.search, stored)) else own_name
    return {translate(name): value for name, value in stored.items()}


def with_own_module_names(stored: Mapping[str, Value]) -> dict[str, Value]:
    """`with_own_names` for the names of modules, each of which is translated as its weight's name is."""
    weights = with_own_names({f"{module}.weight": value for module, value in stored.items()})
    return {name.removesuffix(".weight"): value for name, value in weights.items()}


def stored_names(module: str) -> set[str]:
    """Each name that a checkpoint may have for a module, for matching the patterns in its config.json."""
    mixtral = module.replace(".mlp.", ".block_sparse_moe.")
    for stored, own in PROJECTIONS.items():
        mixtral = mixtral.replace(own, stored) if ".experts." in module else mixtral
    nested = (old + module.removeprefix(new) for old, new in NESTED.items() if module.startswith(new))
    return {module, mixtral, *nested}
