"""Fits an adapter to the base model: to its smoothing, and to the weights that the adapter replaces."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_zoo.checkpoint.adapter import AdapterFile, Factors
from ascend_zoo.checkpoint.errors import CheckpointError
from ascend_zoo.checkpoint.files.folder import open_weights
from ascend_zoo.checkpoint.files.layouts import FP8
from ascend_zoo.checkpoint.files.sources import FLOATS, Files, Listing, Tensors, Wanted
from ascend_zoo.checkpoint.formats.base import Format
from ascend_zoo.log import logger

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
ABSENT_TOKEN = -1e4  # the logit of a token that a trained head has no row for


class Trained(NamedTuple):
    """What an adapter does to a module beside LoRA: y = (weight·x + s·B·A·x) * gain + shift."""

    weight: Tensor | None = None  # replaces the base's weight and bias
    gain: Tensor | None = None
    shift: Tensor | None = None


class Fitted(NamedTuple):
    """An adapter as the layers take it. Both are keyed by the module's name."""

    factors: dict[str, Factors]
    trained: dict[str, Trained]


def fit(file: AdapterFile, format: Format, source: Tensors | Listing, *, tied: bool) -> Fitted:
    """`source` has the base's weights. With a listing, as in `doctor`, only the factors are fitted."""
    factors, trained = smoothed(file.factors, format), dict[str, Trained]()
    if isinstance(source, Listing):
        return Fitted(factors, trained)
    if not isinstance(source, Files):
        if file.others:
            raise CheckpointError(
                f"its {min(file.others)} must be compared with the base's files, and this base has none; "
                "call reload_weights with a folder first"
            )
        return Fitted(factors, trained)
    base = Base(source, tied)
    for module, tensors in file.others.items():
        if change := base.change(module, tensors, factors.get(module)):
            if format.changed_inputs and module not in (EMBEDDING, HEAD):
                raise CheckpointError(f"it retrains {module}, but the base is smoothed; serve the float base")
            trained[module] = change
    is_own_copy = "weight" in file.others.get(EMBEDDING, ())  # modules_to_save unties it from the head
    if tied and EMBEDDING in trained and not is_own_copy:
        trained.setdefault(HEAD, trained[EMBEDDING])
    return base.with_whole_vocabulary(Fitted(factors, trained))


class Base(NamedTuple):
    files: Files
    tied: bool

    def stored_name(self, name: str) -> str:
        tables = f"{EMBEDDING}.weight", f"{HEAD}.weight"
        return next(filter(self.files.stored.get, tables), name) if self.tied and name in tables else name

    def read(self, name: str) -> Tensor | None:
        """A whole tensor, or None if the base has none or has it as integers."""
        stored = self.files.stored.get(name := self.stored_name(name))
        if stored is None or stored.kind not in (*FLOATS, FP8):
            return None
        return self.files.read(name, Wanted(stored.shape, FLOATS), ())

    def require(self, name: str) -> Tensor:
        if (tensor := self.read(name)) is None:
            raise CheckpointError(f"it needs the base's {name} in floating point; serve the float base")
        return tensor

    def equals(self, name: str, tensor: Tensor) -> bool:
        """Up to 16-bit rounding. PEFT saves some tensors whether or not they were trained."""
        if not tensor.is_floating_point():
            return name in self.files.stored and self.files.stored[name].read().long().equal(tensor.long())
        if (own := self.read(name)) is None or own.shape != tensor.shape:
            return False
        return own.equal(tensor := tensor.to(own.dtype)) or own.allclose(tensor, rtol=2**-8, atol=1e-7)

    def change(self, module: str, stored: dict[str, Tensor], factors: Factors | None) -> Trained | None:
        named = {name.removeprefix("base_layer."): tensor for name, tensor in stored.items()}
        own = {name: tensor for name, tensor in named.items() if not self.equals(f"{module}.{name}", tensor)}
        if not own:
            return None
        weight, gain, bias = own.pop("weight", None), None, self.read(f"{module}.bias")
        if (rows := own.pop("trainable_tokens_delta", None)) is not None:  # the rows themselves, not changes
            table = self.require(f"{module}.weight") if weight is None else weight
            weight = table.index_copy(0, own.pop("token_ids"), rows.to(table.dtype))
        if (
            factors
            and module != EMBEDDING
            and (magnitude := own.pop("lora_magnitude_vector", None)) is not None
        ):
            matrix = self.require(f"{module}.weight") if weight is None else weight
            gain = magnitude.float() / (matrix + factors.b @ factors.a).norm(dim=1)  # DoRA
        shifts = [own.pop("lora_B.bias")] if "lora_B.bias" in own else []
        if weight is None and (bias is not None or "bias" in own):  # the base's result has its own bias
            shifts.append(-self.require(f"{module}.bias").float() * (1 if gain is None else gain))
        if (bias := own.pop("bias", bias)) is not None:
            shifts.append(bias.float())
        if own:
            raise CheckpointError(
                f"its {module}.{min(own)} cannot be applied; merge the adapter into the base"
            )
        return Trained(weight, gain, torch.stack(shifts).sum(0) if shifts else None)

    def with_whole_vocabulary(self, adapter: Fitted) -> Fitted:
        """A trainer may have cut the tables to the tokenizer's size, which drops their unused last rows."""
        factors, trained = dict(adapter.factors), dict(adapter.trained)
        for module in trained.keys() & {EMBEDDING, HEAD}:
            if (weight := trained[module].weight) is None:
                continue
            size = self.files.stored[self.stored_name(f"{module}.weight")].shape[0]
            if (missing := size - len(weight)) < 0:
                raise CheckpointError(
                    f"its {module} has {len(weight)} tokens and the base has {size}, and a server's "
                    "vocabulary cannot grow; merge the adapter into the base"
                )
            if missing:
                shift = F.pad(torch.zeros(len(weight)), (0, missing), value=ABSENT_TOKEN)
                trained[module] = Trained(
                    F.pad(weight, (0, 0, 0, missing)), None, shift if module == HEAD else None
                )
            if missing and module in factors:
                a, b = factors[module]
                factors[module] = (
                    Factors(a, F.pad(b, (0, 0, 0, missing)))
                    if module == HEAD
                    else Factors(F.pad(a, (0, missing)), b)
                )
        return Fitted(factors, trained)


def smoothed(factors: dict[str, Factors], base: Format) -> dict[str, Factors]:
    """Smoothing turned each W into diag(outputs)·W·diag(inputs), so B·A must change in the same way."""
    if base.changed_inputs is None:
        return factors
    if base.changed_inputs == "unknown":
        raise CheckpointError(
            "the base's files do not say whether it was smoothed when it was quantized, which would make the "
            """answers wrong. If it was not, add "unsmoothed_base": true to --additional-config; """
            "otherwise make the base with `ascend-zoo quantize`"
        )
    if base.smooth_scales is None:
        raise CheckpointError(
            f"the base was {base.changed_inputs} when it was quantized, so its layers no longer get the "
            "inputs that the adapter knows; serve the float base, or make the base with `ascend-zoo "
            "quantize`, whose Llama and Qwen recipes keep their smoothing scales"
        )
    with open_weights(base.smooth_scales) as file:
        scales = {name: file.get_tensor(name) for name in file.offset_keys()}

    logger.info("Applying the base's smoothing scales to the adapter")

    def scaled(matrix: Tensor, name: str) -> Tensor:
        """A factor of the wrong shape stays unscaled, and its layer refuses it later."""
        return matrix * scales[name] if name in scales and len(scales[name]) == matrix.shape[1] else matrix

    return {
        module: Factors(scaled(a, f"{module}.inputs"), scaled(b.T, f"{module}.outputs").T)
        for module, (a, b) in factors.items()
    }
