"""The ways in which a checkpoint may store its linear layers."""
