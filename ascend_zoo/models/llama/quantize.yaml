# Recipes for `ascend-zoo quantize`; docs/quantize.md explains the keys.
LlamaForCausalLM:
  adapter: Qwen3-32B  # Llama has none of its own, and this one smooths layers of the same names
  schemes:
    w8a8:
      prepare: [{type: iter_smooth, alpha: 0.5}]
      layers:
        "*.down_proj": W8A8_DYNAMIC  # a few tokens' inputs are a thousand times the rest
        "*.o_proj": W8A8_DYNAMIC  # a static scale here adds over 1% to SmolLM2's perplexity
        "*_proj": W8A8
    w8a8-dynamic:
      prepare: [{type: iter_smooth, alpha: 0.5}]
      layers: {"*_proj": W8A8_DYNAMIC}
    w8a16:
      layers: {"*_proj": W8A16}
