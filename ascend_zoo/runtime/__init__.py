"""One step: requests -> Batch -> graph -> sample -> draft. It runs with or without vLLM."""
