import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers import Rope

YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 8192},
        YARN,
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {"attention_factor": 1.5, "truncate": False},
    ],
)
def test_frequencies_and_amplitude_match_transformers(scaling):
    config = LlamaConfig(
        head_dim=64, max_position_embeddings=163840, rope_parameters=scaling | {"rope_theta": 1e4}
    )
    ours, theirs = Rope(64, config.rope_parameters), LlamaRotaryEmbedding(config)
    torch.testing.assert_close(torch.tensor(ours.frequencies), theirs.inv_freq, rtol=1e-5, atol=0)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_an_unknown_scaling_is_refused_by_name():
    with pytest.raises(CheckpointError, match="longrope"):
        Rope(64, {"rope_type": "longrope", "rope_theta": 1e4})


@pytest.mark.parametrize("key", ["rope_theta", "factor"])
@pytest.mark.parametrize("value", [None, "n/a", 0, float("nan"), float("inf")])
def test_a_setting_that_is_no_positive_number_is_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        Rope(64, {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, key: value})
