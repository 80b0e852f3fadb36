"""Checks a command line and chooses its parallel layout, before any worker starts."""
