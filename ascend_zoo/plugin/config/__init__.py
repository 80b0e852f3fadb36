"""Checks and adjusts vLLM's configuration."""
