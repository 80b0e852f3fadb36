"""One rank of a full-size model, from its config.json alone."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import Format, detect_format
from ascend_zoo.cli.quantize.recipe import Recipe, catalogue
from ascend_zoo.layers import Layer
from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.runtime.drafting import ModelProposer
from ascend_zoo.runtime.dry_run import DryRun, Trace
from ascend_zoo.runtime.loading import Loader
from ascend_zoo.runtime.types import Options
from benchmarks.roofline.least import Least
from benchmarks.roofline.prices import Cost, Prices


class ByRecipe(Format):
    """What `ascend-zoo quantize` would write."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def scheme(self, layer: str) -> str:
        return self.recipe.type_of(layer)


@dataclass(frozen=True)
class Deployment:
    model: str  # a folder's name
    scheme: str = "bf16"  # or one of `ascend-zoo quantize`, or "stored" for what config.json says
    layout: Layout = field(default_factory=Layout)
    drafts: int = 0
    eagle: str | None = None  # the draft's folder. Without one, drafts come from the MTP layer
    buffer_mib: int = 1024  # HCCL_BUFFSIZE


class Rank:
    def __init__(
        self,
        configs: Path,
        deployment: Deployment,
        *,
        requests: int,
        tokens: int = 8192,
        length: int | None = None,
        rank: int = 0,
    ) -> None:
        """The limits are vLLM's --max-num-seqs, --max-num-batched-tokens and --max-model-len."""
        self.folder, self.deployment = configs / deployment.model, deployment
        self.config = config = AutoConfig.from_pretrained(self.folder)
        self.options = Options(requests, tokens, length or config.max_position_embeddings, deployment.drafts)
        self.mesh = replace(Mesh.of(deployment.layout, rank), buffer_mib=deployment.buffer_mib)
        model = registry.load_class(registry.MODELS[config.architectures[0]])(config)
        draft = None
        if deployment.eagle:
            settings = json.loads((configs / deployment.eagle / "config.json").read_text())
            draft = registry.draft_class(settings["architectures"])(settings, model)
        elif deployment.drafts:
            draft = model.mtp()
        model.model.lends_embedding |= draft is not None
        self.format = format = self.stored_as()
        self.weight_bytes = self.plan(model, format)
        proposer = None
        if draft and self.mesh.is_last_stage:
            self.weight_bytes += self.plan(draft, Format() if deployment.eagle else format)
            proposer = ModelProposer(draft)
        self.run = DryRun(model, proposer, self.options)

    def stored_as(self) -> Format:
        config, scheme = self.config, self.deployment.scheme
        if scheme == "bf16":
            return Format()
        if scheme == "stored":
            return detect_format(self.folder, config.quantization_config, "int8")
        return ByRecipe(catalogue(config.num_hidden_layers)[config.architectures[0]][scheme])

    def plan(self, network: Layer, format: Format) -> int:
        return Loader([network], format, torch.bfloat16, self.options.positions, self.mesh).device_bytes

    def price(self, trace: Trace, context: int) -> list[Cost]:
        experts = getattr(self.config, "n_routed_experts", 0) or getattr(self.config, "num_experts", 0)
        return Prices(self.mesh, context, experts)(trace)

    def decode(self, requests: int, context: int, *, greedy: bool = True) -> list[Cost]:
        return self.price(self.run.decode(requests, context, greedy=greedy), context)

    def prefill(self, tokens: int, cached: int = 0) -> list[Cost]:
        return self.price(self.run.prefill(tokens, cached), cached + tokens)

    def least_bytes(self, requests: int, context: int) -> float:
        config = SimpleNamespace(**json.loads((self.folder / "config.json").read_text()))
        layout, scheme = self.mesh.layout, self.format.scheme
        return Least(
            config,
            requests,
            context,
            layout.tp,
            layout.dp,
            self.options.drafts,
            lambda name: scheme(name) != "FLOAT",
        ).bytes()
