"""Compares a server's log-probabilities with the reference's."""
