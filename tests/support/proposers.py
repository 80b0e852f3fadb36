"""A random model accepts no real draft. Held to two tokens, it accepts half of these."""

import torch

FEW = [20, 21]


class Guesser:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, step, count):
        return FEW[0] + torch.randint(2, (len(step.last), count), generator=self.generator)
