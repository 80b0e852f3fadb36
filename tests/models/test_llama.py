import pytest
import torch

from tests.support.engine import Engine, load, random_tokens
from tests.support.miniatures import miniature, reference
from tests.support.parity import LIMIT, measure

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("form", "overrides", "dtype"),
    [
        ("bf16", {}, torch.bfloat16),
        ("bf16", {}, torch.float16),
        ("bf16", {"rope_scaling": YARN, "tie_word_embeddings": False}, torch.bfloat16),
        ("bf16", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}, torch.bfloat16),
        ("w8a8", {}, torch.bfloat16),
    ],
    ids=["llama3", "fp16", "yarn-untied", "biases", "w8a8"],
)
def test_parity_in_a_mixed_chunked_batch(form, overrides, dtype):
    folder = miniature("llama", form, **overrides)
    jobs = Engine(*load(folder, dtype=dtype)).generate([random_tokens(n, n) for n in (1, 40, 127, 129, 260)])
    assert measure(reference(folder), [job.sample for job in jobs]).score <= LIMIT
