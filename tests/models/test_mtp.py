"""Multi-token prediction's own logits, since a broken draft still gives the right text."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.formats.modelslim import DESCRIPTION
from tests.support.drafts import mtp_logits
from tests.support.engine import load
from tests.support.families import NARROW, check_drafts
from tests.support.miniatures import miniature, without_choices
from tests.support.paths import FIXTURES

LAYER = "model.layers.2."


def check(folder, original=None, **settings):
    model, proposer = load(without_choices(folder), mtp=True)
    check_drafts(model, proposer.draft, partial(mtp_logits, without_choices(original or folder)), **settings)


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewritten(folder, target, tensors):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("deepseek_v3", "bf16"),
        ("deepseek_v3_2", "w8a8"),
        pytest.param("deepseek_v3", "w8a8", marks=pytest.mark.full),
        pytest.param("deepseek_v3_2", "bf16", marks=pytest.mark.full),
    ],
)
def test_logits_at_each_depth(name, form):
    check(miniature(name, form, **NARROW))


@pytest.mark.parametrize(("name", "sizes"), [("deepseek_v3_2", NARROW), ("glm5", {})])
@pytest.mark.full
def test_a_draft_that_chooses_its_keys_and_experts(name, sizes):
    folder = miniature(name, **sizes)
    model, proposer = load(folder, mtp=True, dtype=torch.float16)
    check_drafts(model, proposer.draft, partial(mtp_logits, folder), lengths=[122], choices=True)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["deepseek_v3-w8a8", "deepseek_v32-w8a8-quarot"])
def test_modelslim_exports(name):
    check(FIXTURES / name, lengths=[20])


def test_a_layer_without_its_own_embedding_and_head_borrows_the_targets(tmp_path):
    folder = miniature("deepseek_v3", **NARROW)
    tensors = tensors_of(folder)
    tensors[f"{LAYER}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    copies = rewritten(folder, tmp_path / "copies", tensors)
    del tensors[f"{LAYER}shared_head.head.weight"], tensors[f"{LAYER}embed_tokens.weight"]
    check(rewritten(folder, tmp_path / "bare", tensors), copies, lengths=[20])


def test_a_stored_rotation_turns_the_state_first(tmp_path):
    """The rotation is a shuffle, and the weights that read the state are shuffled to match."""
    folder = miniature("deepseek_v3", "w8a8", **NARROW)
    tensors, order = tensors_of(folder), torch.randperm(256, generator=torch.Generator().manual_seed(0))
    tensors["rot.weight"] = torch.eye(256)[order]
    tensors[f"{LAYER}hnorm.weight"] = tensors[f"{LAYER}hnorm.weight"][order]
    tensors[f"{LAYER}eh_proj.weight"][:, 256:] = tensors[f"{LAYER}eh_proj.weight"][:, 256 + order]
    turned = rewritten(folder, tmp_path / "turned", tensors)
    description = json.loads((folder / DESCRIPTION).read_text()) | {"is_rot_used": True}
    (turned / DESCRIPTION).write_text(json.dumps(description))
    check(turned, folder, lengths=[20])
    load(turned)  # without MTP the matrix is left aside


def test_missing_draft_tensors_are_named(tmp_path):
    folder = miniature("deepseek_v3", **NARROW)
    tensors = {name: tensor for name, tensor in tensors_of(folder).items() if not name.startswith(LAYER)}
    with pytest.raises(CheckpointError, match=f"{LAYER}enorm.weight is missing"):
        load(rewritten(folder, tmp_path / "bare", tensors), mtp=True)
