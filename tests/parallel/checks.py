from ascend_zoo.gates.parity import LIMIT, Sample
from tests.parallel import work
from tests.support.server import assert_parity


def check(ranks, layout, folder, limit=LIMIT, **settings):
    """All ranks give the same log-probabilities, and prompts and decodes each match transformers."""
    first, *others = ranks.run(layout, work.generate, folder, **settings)
    assert all(other == first for other in others)
    decodes = [Sample(sample.tokens, sample.logprobs[-8:]) for sample in first.samples]
    assert_parity(folder, limit, prompts=first.samples, decodes=decodes)
    return first
