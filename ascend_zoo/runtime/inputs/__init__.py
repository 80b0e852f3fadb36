"""From the scheduler's requests to the tensors that a model reads."""
