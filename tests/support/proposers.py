"""A random model accepts no real draft. Held to two tokens, it accepts half of these."""

import shutil

import torch
from safetensors.torch import load_file, save_file

FEW = [20, 21]


class Guesser:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, step, count):
        return FEW[0] + torch.randint(2, (len(step.last), count), generator=self.generator)


def favouring_few(source, folder):
    """A copy of a DeepSeek checkpoint whose MTP head proposes only those two, by the sign of one logit."""
    for path in shutil.copytree(source, folder).glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for head in (tensor for name, tensor in tensors.items() if "shared_head.head" in name):
            row = head[0].clone()
            head.zero_()[FEW] = torch.stack([row, -row])
        save_file(tensors, path, {"format": "pt"})
    return folder
