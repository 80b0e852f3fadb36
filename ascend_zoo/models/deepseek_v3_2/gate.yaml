architectures: [DeepseekV32ForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
retrieval: {tokens: 16384, items: 100, score: 0.97}
checkpoints:
  - names: [deepseek-ai/DeepSeek-V3.2-Exp, deepseek-ai/DeepSeek-V3.2]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        generation: {max_gen_toks: 2048, chat_template_kwargs: {thinking: false}}
        score: 0.95
        slack: 0.02
        source: vllm-ascend's nightly baseline for DeepSeek-V3.2-W8A8; AISBench, gsm8k-lite, 0-shot chat
        source_scheme: w8a8
    acceptance:
      mtp:
        ranges: [[0.75, 0.98]]
        source: DeepSeek-V3 technical report, 5.4.3 (0.85 to 0.90 for V3), widened for other prompts
