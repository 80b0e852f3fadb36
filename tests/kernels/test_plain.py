"""`plain_ops`: every twin's torch runs on the device. As a script, this file is the virtual NPU's half."""

import subprocess
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_zoo import kernels
from ascend_zoo.kernels.host import TWINS
from ascend_zoo.kernels.table import SEPARABLE, bound, can_capture, has_nz_caches, on_device, ops, use_plain
from tests.kernels.calls import calls, on_host
from tests.support.paths import ROOT, VIRTUAL_NPU

FUSED = ("RmsNorm", "Quant", "Attention", "Moe", "Grouped", "Rope", "Prolog", "Indexer", "Delta", "Format")


def test_plain_torch_on_the_device_gives_every_kernels_values_and_launches_no_fused_operator(tmp_path):
    trace = tmp_path / "trace"
    command = [VIRTUAL_NPU, "--trace", trace, "python", "-m", "tests.kernels.test_plain"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launched = {line for line in trace.read_text().splitlines() if line.startswith("launch")}
    assert "launch aclnnMatmul" in launched or "launch aclnnMm" in launched
    assert not [line for line in launched if any(word in line for word in FUSED)]


def test_only_a_plain_operator_that_reads_weights_ends_the_nz_layout():
    weight = torch.ones(32, 32, dtype=torch.int8)
    with bound("host"):
        use_plain(["npu_rms_norm"])
        assert kernels.to_nz(weight) is not weight and ops.nz_caches and ops.plain == {"npu_rms_norm"}
        use_plain(["npu_quant_matmul"])
        assert kernels.to_nz(weight) is weight and ops.nz_caches
        assert {"npu_mla_prolog_v3", "npu_grouped_matmul_swiglu_quant_v2"} < ops.plain
        use_plain(["npu_fused_infer_attention_score"])
        assert not ops.nz_caches
    assert not ops.plain and ops.nz_caches


def test_a_plain_operator_that_communicates_is_not_fused():
    matrix, exchange = kernels.Matrix(torch.ones(256, 8), None, torch.bfloat16), ("a3", 8, 64, 4, 1024, 200)
    assert matrix.fuses(2) and kernels.dispatch_capacity(*exchange)
    with bound("host"):
        use_plain(["npu_all_gather_base_mm", "npu_moe_distribute_combine_v2"])
        assert not matrix.fuses(2) and not kernels.dispatch_capacity(*exchange)


@pytest.mark.parametrize(
    ("cann", "has"),
    [("9.2.1", True), ("10.0.RC1.alpha001", True), ("9.2.0-beta.1", False), ("8.3.RC1", False), ("", False)],
)
def test_nz_caches_follow_the_cann_version(cann, has):
    assert has_nz_caches(cann) == has


def main():
    """Each call is made in a graph, unless one of its twins is declared to wait for the device."""
    expected = on_host(torch.bfloat16)
    with bound("npu"):
        use_plain(TWINS.keys() - SEPARABLE)
        # Layers avoid these when they are plain, but the later calls here need what they write.
        vars(ops).update({name: partial(on_device, TWINS[name]) for name in SEPARABLE}, plain=frozenset())
        for (name, function, args, kwargs), on_cpu in zip(
            calls(torch.bfloat16, "npu"), expected, strict=True
        ):
            used = operators_of(function, args, kwargs)
            if can_capture(used) and not used & SEPARABLE:
                with torch.npu.graph(graph := torch.npu.NPUGraph()):
                    results = function(*args, **kwargs)
                graph.replay()
            else:
                results = function(*args, **kwargs)
            for one, other in zip(tree_leaves((results, args, kwargs)), tree_leaves(on_cpu), strict=True):
                if isinstance(one, torch.Tensor):
                    torch.testing.assert_close(one.cpu(), other, equal_nan=True, msg=f"{name}: {{}}".format)


def operators_of(function, args, kwargs):
    used = set()

    def noting(name, *operands, **options):
        used.add(name)
        return on_device(TWINS[name], *operands, **options)

    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    with bound("shapes"):
        vars(ops).update({name: partial(noting, name) for name in TWINS})
        function(*args, **kwargs)
    return used


if __name__ == "__main__":
    main()
