"""One EAGLE3 draft on a model and on its rotated twin. A wrong rotation leaves the text right."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.runtime.heads.drafting import EagleProposer
from ascend_zoo.runtime.types import Sampling
from tests.support.drafts import eagle3_logits
from tests.support.engine import Engine, load_with_eagle3, random_tokens
from tests.support.families import check_drafts
from tests.support.miniatures import miniature
from tests.support.quantized import Export, rotate


def target():
    return miniature("qwen", num_hidden_layers=6, tie_word_embeddings=False)


def with_draft(folder, draft_folder=None):
    return load_with_eagle3(folder, draft_folder or miniature("qwen_eagle3"))


def test_the_draft_gives_the_logits_that_it_does_on_the_unrotated_model(tmp_path):
    expected = partial(eagle3_logits, target(), miniature("qwen_eagle3"))
    check_drafts(*with_draft(rotate(target(), tmp_path / "model")), expected, lengths=[10])


def test_acceptance_is_as_on_the_unrotated_model(tmp_path):
    """With the layers' outputs turned down, the next token follows from the last, and so can a draft."""
    model, draft = Export(target()), Export(miniature("qwen_eagle3"))
    for export in (model, draft):
        for layer in export.layers("(o|down)_proj"):
            export.tensors[f"{layer}.weight"] = export.tensors[f"{layer}.weight"] * 0
    # The draft's state is the last token's embedding, and its head gives the token after the next.
    table, head = model.tensors["model.embed_tokens.weight"], model.tensors["lm_head.weight"]
    following = ((table * model.tensors["model.norm.weight"]).float() @ head.float().T).argmax(1)
    heads = torch.zeros(table.shape).index_add_(0, following[following], table.float())
    draft.config["draft_vocab_size"] = len(table)
    del draft.tensors["d2t"]
    draft.tensors |= {
        "lm_head.weight": heads,
        "norm.weight": torch.ones(256),
        "fc.weight": torch.eye(256, 768),
    }
    plain, draft = model.write(tmp_path / "plain"), draft.write(tmp_path / "draft", description=None)

    def acceptance(folder):
        model, proposer = with_draft(folder, draft)
        engine = Engine(model, EagleProposer(proposer), drafts=1)
        jobs = engine.generate([random_tokens(5, seed) for seed in range(4)], 16, Sampling())
        return torch.tensor([count for job in jobs for count in job.accepted]).float().mean().item()

    rates = acceptance(plain), acceptance(rotate(plain, tmp_path / "turned"))
    print(f"ACCEPTANCE {rates}")
    assert rates[0] > 0.6 and rates[1] == pytest.approx(rates[0], abs=0.15)


def test_a_rotation_that_is_absent_or_misshapen_is_named(tmp_path):
    folder = rotate(target(), tmp_path / "model")
    save_file({"global_rotation": torch.eye(8)}, folder / "optional/quarot.safetensors")
    with pytest.raises(CheckpointError, match=r"no finite global_rotation \[256, 256\]"):
        with_draft(folder)
    (folder / "optional/quarot.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"quarot\.safetensors.*ngram"):
        with_draft(folder)
    export = Export(target())
    export.description["is_rot_used"] = True
    with pytest.raises(CheckpointError, match="does not name"):
        with_draft(export.write(tmp_path / "unnamed"))
