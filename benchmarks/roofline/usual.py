"""Each published model in the layout of its usual launch, at the full length of its config.json."""

from dataclasses import replace

from ascend_zoo.parallel import Layout
from benchmarks.roofline.deployment import Deployment, experts

V32 = Deployment("DeepSeek-V3.2", "w8a8", experts(tp=8, dp=2), drafts=3)
V32_INT8 = replace(V32, int8_caches=("latents", "keys"))
R1 = Deployment("DeepSeek-R1", "w8a8", experts(tp=8, dp=2), drafts=1)
QWEN3_32B = Deployment("Qwen3-32B", "w8a8", Layout(tp=4), requests=80, tokens=40960)
QWEN3_30B = Deployment("Qwen3-30B-A3B", "w8a8", requests=100, tokens=16384)
QWEN3_235B = Deployment("Qwen3-235B-A22B", "bf16", experts(tp=8, dp=4), requests=32, tokens=8192)
QWEN3_NEXT = Deployment("Qwen3-Next-80B-A3B", "bf16", Layout(tp=4), drafts=3, requests=64)

USUAL = [
    V32,
    R1,
    Deployment("DeepSeek-V3", "stored", experts(dp=32), drafts=1, requests=28),
    Deployment("DeepSeek-V2-Lite-Chat", requests=64),
    Deployment("Llama-3.1-8B", requests=64),
    Deployment("Llama-3.2-3B-Instruct", requests=64),
    Deployment("Qwen2.5-7B-Instruct", requests=64),
    Deployment("Qwen3-0.6B", requests=64),
    Deployment("Qwen3-8B", requests=64),
    QWEN3_32B,
    Deployment("Qwen3-32B-FP8", "stored", Layout(tp=4, sequence_parallel=True), requests=80),
    QWEN3_30B,
    QWEN3_235B,
    QWEN3_NEXT,
]
EAGLES = {"Qwen3-8B": "Qwen3-8B-EAGLE3", "Qwen3-235B-A22B": "Qwen3-235B-A22B-EAGLE3"}
