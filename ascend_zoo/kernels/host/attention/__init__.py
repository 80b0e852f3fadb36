"""Twins of the attention operators."""
