"""transformers' reading of a checkpoint, which the server is held to."""
