"""The vLLM worker, and what it does at start-up."""
