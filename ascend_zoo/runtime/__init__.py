"""Runs steps: it builds a batch, runs the model, samples and drafts. It does not import vLLM."""
