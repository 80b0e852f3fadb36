"""Tries the vendor's operators against their twins, on a few layers with random weights."""
