"""The operator trial's random weights must load in every form and layout that a checkpoint does."""

import pytest
import torch

from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.runtime.trial.rehearsal import RandomWeights
from tests.support.engine import plan
from tests.support.gated import small


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(tp=2, expert_parallel=True)], ids=["tp", "ep"])
@pytest.mark.parametrize("form", ["bf16", "w8a8", "fp8"])
@pytest.mark.parametrize("name", ["deepseek_v3_2", "qwen3_next"])
def test_a_rank_gets_finite_values_in_every_tensor(name, form, layout):
    loader = plan(small(name, form), mesh=Mesh.of(layout, 1), mtp=True)
    loader.run(RandomWeights(), torch.device("cpu"))
    tensors = [tensor for layer in loader.layers for tensor in layer.state_dict().values()]
    assert tensors and all(tensor.isfinite().all() for tensor in tensors)
