"""What turns the Llama miniature into one of examples/family: its second layer does not rotate."""

SETTINGS = {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "no_rope_layers": [1, 0],
    "pad_token_id": 1,
}
