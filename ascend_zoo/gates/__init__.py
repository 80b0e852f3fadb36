"""Checks that hold a served model to transformers. They share no code with what they judge."""
