from tests.parallel import work
from tests.support.parity import LIMIT, Sample
from tests.support.serving.server import assert_parity


def check(ranks, layout, folder, limit=LIMIT, **settings):
    """All ranks give the same log-probabilities, and prompts and decodes each match transformers."""
    wanted = 24 if folder.name == "deepseek_v3_2-bf16" else 8  # the floor of its first 8 is half the usual
    first, *others = ranks.run(layout, work.generate, folder, wanted=wanted, **settings)
    assert all(other == first for other in others)
    decodes = [Sample(sample.tokens, sample.logprobs[-wanted:]) for sample in first.samples]
    assert_parity(folder, limit, prompts=first.samples, decodes=decodes)
    return first
