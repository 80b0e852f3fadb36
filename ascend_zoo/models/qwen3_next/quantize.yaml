# Recipes for `ascend-zoo quantize`; docs/quantize.md explains the keys.
Qwen3NextForCausalLM:
  adapter: Qwen3-Next-80B-A3B-Instruct
  keep: mtp.  # nothing below alters the residual stream, so the float draft still fits
  prepare: [{type: flex_smooth_quant, enable_subgraph_type: [norm-linear]}]
  layers:  # the vendor's choice, which has no static layer
    "model.*.self_attn.[qkv]_proj": W8A8_DYNAMIC
    "model.*.in_proj_qkvz": W8A8_DYNAMIC
    "model.*.experts.*": W8A8_DYNAMIC
  schemes: {w8a8: {}, w8a8-dynamic: {}}
