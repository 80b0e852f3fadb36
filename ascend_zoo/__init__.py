"""Ascend-native models for vLLM."""
