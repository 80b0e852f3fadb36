"""Runs a checkpoint in transformers, as the reference that the server is compared with."""
