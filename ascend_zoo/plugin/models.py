"""Finds the checkpoint that vLLM's flags name, checks that the model fits, and only then fetches it."""

from pathlib import Path

from huggingface_hub import snapshot_download
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import CheckpointError, detect_format
from ascend_zoo.checkpoint.formats import DESCRIPTION, BlockFp8, ModelSlim
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers import CausalLM, Layer
from ascend_zoo.log import logger
from ascend_zoo.parallel import Mesh
from ascend_zoo.plugin.settings import Settings
from ascend_zoo.runtime.caches import Caches
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.drafting import Proposer
from ascend_zoo.runtime.loading import Loader
from ascend_zoo.runtime.memory import require_fit
from ascend_zoo.runtime.types import Options


def fetch(config: VllmConfig, model: ModelConfig, pattern: str) -> Path:
    """The checkpoint's folder. From a hub, only the top-level files that match are downloaded."""
    if Path(model.model).is_dir():
        return Path(model.model)
    download = snapshot_download
    if envs.VLLM_USE_MODELSCOPE:
        from modelscope import snapshot_download as download  # type: ignore[no-redef]
    return Path(
        download(
            model.model,
            revision=model.revision,
            cache_dir=config.load_config.download_dir,
            allow_patterns=[pattern],
            ignore_patterns=["*/*"],
            token=model.hf_token,
        )
    )


def plan(config: VllmConfig, model: ModelConfig, layers: list[Layer], options: Options, mesh: Mesh) -> Loader:
    stored = getattr(model.hf_config, "quantization_config", None)
    format = detect_format(
        fetch(config, model, "*.json"), stored, Settings.read(config.additional_config).fp8_weights
    )
    if model.quantization and not isinstance(format, ModelSlim | BlockFp8):
        raise CheckpointError(
            f"--quantization {model.quantization} was given, but {model.model} is not quantized "
            f"(it has no {DESCRIPTION} and no FP8 settings); drop the flag"
        )
    if isinstance(format, BlockFp8):
        logger.info("%s", format)
    return Loader(layers, format, config.model_config.dtype, options.positions, mesh)


def load(
    config: VllmConfig, options: Options, device: Device, budget: int
) -> tuple[CausalLM, Proposer | None]:
    target = config.model_config
    model = registry.model_class(target.architectures)(vllm_config=config)
    loader = plan(config, target, [model], options, Mesh())
    # Under --max-model-len -1, vLLM shortens requests until one fits.
    tokens = BLOCK_SIZE if target.original_max_model_len == -1 else options.max_length
    require_fit(loader.device_bytes, Caches(loader.layers).bytes_for(tokens), tokens, budget)
    loader.load(
        fetch(config, target, "*.safetensors"), device.torch, progress=config.load_config.use_tqdm_on_load
    )
    return model, None
