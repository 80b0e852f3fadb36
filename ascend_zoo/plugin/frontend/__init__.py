"""Additions to vLLM's command line and API server."""
