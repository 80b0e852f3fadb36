architectures: [SmolLM3ForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
