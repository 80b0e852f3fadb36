"""Accuracy checks of a served model against transformers. They share no code with the model under test."""
