architectures: [DeepseekV2ForCausalLM, DeepseekV3ForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
checkpoints:
  - names: [deepseek-ai/DeepSeek-V2-Lite]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 8
        score: 0.411
        slack: 0.03
        source: DeepSeek's README for V2-Lite; its own prompts, settings not given
  - names: [deepseek-ai/DeepSeek-V2-Lite-Chat]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        generation: {max_gen_toks: 1024}
        score: 0.72
        slack: 0.03
        source: DeepSeek's README for V2-Lite-Chat; its own prompts, settings not given
  - names: [deepseek-ai/DeepSeek-V3-Base]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 8
        score: 0.893
        slack: 0.02
        source: DeepSeek's README for V3; its own prompts, 8-shot
      - task: piqa
        metric: acc_norm
        score: 0.847
        slack: 0.02
        source: DeepSeek's README for V3; its own prompts, 0-shot
    acceptance: &mtp
      mtp:
        ranges: [[0.75, 0.98]]
        source: DeepSeek-V3 technical report, 5.4.3 (0.85 to 0.90 for V3), widened for other prompts
  - names: [deepseek-ai/DeepSeek-V3, deepseek-ai/DeepSeek-V3-0324, deepseek-ai/DeepSeek-R1]
    acceptance: *mtp
  - names: [deepseek-ai/DeepSeek-V3.1]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        generation: {max_gen_toks: 2048}
        score: 0.9628
        slack: 0.02
        source: vllm-ascend's tutorial for DeepSeek-V3.1; AISBench, its own prompts
    acceptance: *mtp
  - names: [deepseek-ai/DeepSeek-R1-0528]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        chat: true
        context: 16384
        generation: {max_gen_toks: 15360, temperature: 0.6, top_p: 0.95, until: []}
        score: 0.95
        slack: 0.02
        source: vllm-ascend's nightly baseline for the W8A8 model; AISBench, gsm8k-lite, 0-shot chat
        source_scheme: w8a8
    acceptance: *mtp
