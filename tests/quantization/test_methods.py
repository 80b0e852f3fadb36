"""Each method on any shard, against the reference's layer on the same numbers."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ascend_zoo.checkpoint import Files, Weights
from ascend_zoo.checkpoint.formats.compressed import CompressedTensors
from ascend_zoo.checkpoint.formats.modelslim import ModelSlim
from ascend_zoo.gates.reference.linear import UNFOLDED, integer_linear, unpack_int4
from ascend_zoo.kernels import quantize_dynamic
from ascend_zoo.quantization import Expert, Shard, load_experts, load_linear
from tests.support.quantized import SCHEMES, quantize, seeded

HIDDEN, WIDTH = 128, 192  # a half of the width is no multiple of the int4 product's 64
COMPRESSED = {
    "format": "int-quantized",
    "config_groups": {
        "all": {
            "targets": ["re:.*proj"],
            "weights": {"strategy": "channel"},
            "input_activations": {"symmetric": False},
        }
    },
}
pytestmark = [
    pytest.mark.parametrize("kind", [*SCHEMES, UNFOLDED]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half]),
]


def checkpoint(folder, kind, dtype, shapes, biased=False):
    """Our view of the layers, and the reference's."""
    tensors, references = {}, {}
    for layer, shape in shapes.items():
        weight = torch.randn(shape, generator=seeded(layer)) / shape[1] ** 0.5
        bias = torch.randn(shape[0], generator=seeded(layer)) if biased else None
        own = quantize(layer, "W8A8" if kind == UNFOLDED else kind, weight, bias)
        own |= {"bias": bias} if biased else {}
        if kind == UNFOLDED:
            own["input_zero_point"] = own.pop("input_offset").to(torch.int8)
            del own["deq_scale"], own["quant_bias"]
        values = unpack_int4(own["weight"]) if kind == "W4A8_DYNAMIC" else own["weight"]
        references[layer] = integer_linear(kind, values, bias, own.__getitem__)
        tensors |= {f"{layer}.{suffix}": tensor for suffix, tensor in own.items()}
    save_file(tensors, folder / "weights.safetensors")
    format = ModelSlim(dict.fromkeys(tensors, kind) | {"version": "1.0.0"})
    format = CompressedTensors(COMPRESSED) if kind == UNFOLDED else format
    return Weights(format, dtype, 1, source=Files(folder), device=torch.device("cpu")), references


def cuts(size, ranks):
    return [slice(rank * size // ranks, (rank + 1) * size // ranks) for rank in range(ranks)]


def assert_near(given, wanted, within):
    assert (given.float() - wanted).norm() < within * wanted.norm()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_linear_layer_split_either_way(tmp_path, kind, dtype, ranks):
    weights, references = checkpoint(tmp_path, kind, dtype, {"proj": (WIDTH, HIDDEN)}, biased=True)
    x = torch.randn(9, HIDDEN, generator=seeded("x")).to(dtype)

    def product(rows, columns):
        return load_linear([Shard(weights / "proj", WIDTH, HIDDEN, rows, columns, True)])(
            x[:, columns]
        ).float()

    wanted = references["proj"](x.float())
    assert_near(torch.cat([product(rows, slice(0, HIDDEN)) for rows in cuts(WIDTH, ranks)], 1), wanted, 0.01)
    assert_near(sum(product(slice(0, WIDTH), columns) for columns in cuts(HIDDEN, ranks)), wanted, 0.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_experts_with_an_idle_one_and_rows_that_belong_to_none(tmp_path, kind, dtype, ranks):
    sizes = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    shapes = {f"{number}.{name}": shape for number in range(3) for name, shape in sizes.items()}
    weights, references = checkpoint(tmp_path, kind, dtype, shapes)
    x, counts, whole = torch.randn(12, HIDDEN, generator=seeded("x")).to(dtype), [4, 0, 5], slice(0, HIDDEN)
    x[9:] = torch.nan

    def share(mine):
        parts = {"gate_proj": (mine, whole), "up_proj": (mine, whole), "down_proj": (whole, mine)}
        method = load_experts(
            [
                Expert(*(Shard(weights / n / name, *sizes[name], *parts[name]) for name in sizes))
                for n in range(3)
            ]
        )
        return method(*quantize_dynamic(x) if method.takes_int8 else (x, None), torch.tensor(counts)).float()

    def expert(number, rows):
        gate, up, down = (references[f"{number}.{name}"] for name in sizes)
        return down(F.silu(gate(rows)) * up(rows))

    wanted = torch.cat([expert(number, rows) for number, rows in enumerate(x[:9].float().split(counts))])
    assert_near(sum(map(share, cuts(WIDTH, ranks)))[:9], wanted, 0.025)
