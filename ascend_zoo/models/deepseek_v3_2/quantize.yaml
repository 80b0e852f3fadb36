# Recipes for `ascend-zoo quantize`; docs/quantize.md explains the keys.
DeepseekV32ForCausalLM:
  adapter: DeepSeek-V3.2
  reads_fp8: true
  needs: [model.safetensors.index.json, model-00163-of-000163.safetensors]
  prepare: [{type: quarot}, {type: flex_smooth_quant, enable_subgraph_type: [norm-linear, ov]}]
  schemes:
    w8a8:
      layers:
        "*.indexer.*": FLOAT
        "*.kv_b_proj": FLOAT  # it is absorbed into the query and the output
        "*.self_attn.*_proj*": W8A8
        "*.mlp.*_proj": W8A8_DYNAMIC
    w8a8-dynamic:
      layers:
        "*.indexer.*": FLOAT
        "*.kv_b_proj": FLOAT
        "*.self_attn.*_proj*": W8A8_DYNAMIC
        "*.mlp.*_proj": W8A8_DYNAMIC
    w4a8:
      layers:
        "*.q_b_proj": W8A8_DYNAMIC
        "*.o_proj": W8A8_DYNAMIC
        "model.layers.$layers.mlp.*_proj": W8A8_DYNAMIC  # the draft
        "*.experts.*": W4A8_DYNAMIC
        "*.mlp.*_proj": W8A8_DYNAMIC
