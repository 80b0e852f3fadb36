"""What a dry run reserves depends on the step alone."""

import torch

from ascend_zoo.kernels.table import ops
from ascend_zoo.runtime.memory.dry_run import recording
from ascend_zoo.runtime.memory.segments import Segments


def test_an_operators_results_are_allocated_in_their_order(monkeypatch):
    sizes, take = [], Segments.take
    monkeypatch.setattr(Segments, "take", lambda self, size: sizes.append(size) or take(self, size))
    x = torch.empty(4, 64, dtype=torch.bfloat16, device="meta")
    with recording({}):
        kept = [(x.sort(), ops.npu_rms_norm(x, x[0])) for _ in range(30)]
    values, indices, normed, rstd = 4 * 64 * 2, 4 * 64 * 8, 4 * 64 * 2, 4 * 4
    assert sizes == [values, indices, normed, rstd] * len(kept)
