"""Finds a checkpoint's files, checks them, and reads their tensors."""
