"""The contract and the served models under the older releases, each in an environment of its own."""

import pytest

from tools.vllm_upstream.commands import main
from tools.vllm_upstream.environments import supported_releases


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("version", supported_releases()[:-1])
def test_release(version, capsys):
    main(["check", version, "--retries", "0"])
    output = capsys.readouterr()
    assert output.out == f"# vLLM {version}: passed\n", output.out + output.err
