architectures: [Qwen3NextForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
retrieval: {tokens: 16384, items: 100, score: 0.97}
checkpoints:
  - names: [Qwen/Qwen3-Next-80B-A3B-Instruct]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        generation: {max_gen_toks: 2048}
        score: 0.9553
        slack: 0.02
        source: vllm-ascend's tutorial for Qwen3-Next; AISBench, its own prompts
    acceptance:
      mtp:
        ranges: [[0.75, 0.98], [0.36, 0.9], [0.12, 0.8]]
        source: vllm-ascend's test (0.85, 0.46 and 0.19; greedy completions), widened for other prompts
