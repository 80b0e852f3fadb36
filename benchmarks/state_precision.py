"""What a bfloat16 recurrent state costs over 4,000 decode steps, each of which rounds it. Runs on a CPU.

python benchmarks/state_precision.py
"""

import torch
import torch.nn.functional as F

from ascend_zoo import kernels

TOKENS, LAST = 4000, 500
KINDS = (torch.float32, torch.bfloat16)


def main() -> None:
    """Heads of the published size, on random inputs. A head forgets by 1/e in `memory` tokens."""
    memory, beta = torch.cartesian_prod(torch.tensor([10.0, 100, 1000, 10000]), torch.tensor([0.5, 0.02])).T
    q, k = F.normalize(torch.randn(2, TOKENS, 1, len(beta), 128), dim=-1).bfloat16()
    v, one = torch.randn(q.shape).bfloat16(), torch.ones(1, dtype=torch.int32)
    gates, where = (
        (-1 / memory[None], beta[None].bfloat16()),
        {"lengths": one, "slots": one - 1, "resume": one},
    )

    def run(kind: torch.dtype) -> torch.Tensor:
        state = torch.zeros(1, len(beta), 128, 128, dtype=kind)
        steps = [
            kernels.recurrent_delta_rule(*token, *gates, state, **where)
            for token in zip(q, k, v, strict=True)
        ]
        return torch.cat(steps[-LAST:]).float()

    exact, rounded = map(run, KINDS)
    errors = (rounded - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))
    for row in zip(memory, beta, errors, strict=True):
        print("memory {:5.0f}, beta {:.2f}: the output moves by {:.1%}".format(*row))


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
