"""Starts and queries the server under test."""
