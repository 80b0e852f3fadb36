"""Describes the KV cache to vLLM's scheduler, and offloads it to host memory."""
