"""GLM-5 against transformers. The miniature's last layer shares the indexer of the one before."""

import pytest

from ascend_zoo.checkpoint import CheckpointError
from tests.support.engine import plan
from tests.support.families import check_form, check_prefix_hits
from tests.support.miniatures import miniature


@pytest.mark.parametrize("form", ["bf16", "fp8", "w8a8"])
def test_parity(form):
    check_form("glm5", form)


def test_the_fused_prolog_takes_its_wider_heads():
    check_form("glm5", "bf16", hidden_size=1024, q_lora_rank=2048, num_hidden_layers=1)


def test_prefix_hits():
    check_prefix_hits(miniature("glm5"))


@pytest.mark.parametrize("setting", [{"indexer_types": ["shared", "full", "full"]}], ids=str)
def test_an_indexer_that_it_lacks_is_refused(setting):
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        plan(miniature("glm5"), **setting)
