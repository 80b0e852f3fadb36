architectures: [GlmMoeDsaForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
retrieval: {tokens: 16384, items: 100, score: 0.97}
checkpoints:
  - names: [zai-org/GLM-5, zai-org/GLM-5.1]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        context: 10240
        generation: {max_gen_toks: 8192, temperature: 1.0, until: []}
        score: 0.95
        slack: 0.02
        source: vllm-ascend's baselines, 0.95 for GLM-5 and 0.9688 for GLM-5.1; AISBench, gsm8k-lite, 8,192 tokens
