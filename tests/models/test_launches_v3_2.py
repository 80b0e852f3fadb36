import json
import subprocess

from tests.support.paths import ROOT, VIRTUAL_NPU


def test_a_decode_layer_takes_at_most_30_launches_and_36_in_w8a8_whatever_the_expert_count(tmp_path):
    command = [VIRTUAL_NPU, "--trace", tmp_path / "trace", "python", "-m", "tests.models.launches_v3_2"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    for scheme, most, product in (("bf16", 30, "MlaProlog"), ("w8a8", 36, "Quantize")):
        with_16, with_256 = found[scheme]
        print(scheme, len(with_16), *with_16, sep="\n")
        assert with_16 == with_256 and len(with_16) <= most
        assert all(event.startswith("launch capture:aclnn") for event in with_16)
        for operator in (product, "LightningIndexer", "SparseFlashAttention", "GroupedMatmul"):
            assert any(operator in event for event in with_16)
