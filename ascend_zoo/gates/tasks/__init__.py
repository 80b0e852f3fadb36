"""Scores a server on lm-eval tasks and on long-context retrieval."""
