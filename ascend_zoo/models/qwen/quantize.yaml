# Recipes for `ascend-zoo quantize`; docs/quantize.md explains the keys.
Qwen2ForCausalLM:
  adapter: Qwen2-7B  # Qwen2.5's adapter names no layers to smooth
  schemes: &dense
    w8a8:
      prepare: [{type: iter_smooth, alpha: 0.5}]
      layers:
        "*.down_proj": W8A8_DYNAMIC  # a few tokens' inputs are a thousand times the rest
        "*_proj": W8A8
    w8a8-dynamic:
      prepare: [{type: iter_smooth, alpha: 0.5}]
      layers: {"*_proj": W8A8_DYNAMIC}
    w8a16:
      layers: {"*_proj": W8A16}

Qwen3ForCausalLM:
  adapter: Qwen3-32B
  schemes: *dense

Qwen3MoeForCausalLM:
  adapter: Qwen3-30B
  prepare: [{type: flex_smooth_quant, enable_subgraph_type: [norm-linear, ov]}]
  schemes:
    w8a8:
      layers: {"*.self_attn.*_proj": W8A8, "*_proj": W8A8_DYNAMIC}
    w8a8-dynamic:
      layers: {"*_proj": W8A8_DYNAMIC}
    w4a8:
      layers: {"*.experts.*": W4A8_DYNAMIC, "*_proj": W8A8_DYNAMIC}
