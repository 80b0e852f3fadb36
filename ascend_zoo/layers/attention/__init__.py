"""Attention over each kind of cache: dense, int8, latent, sparse and recurrent."""
