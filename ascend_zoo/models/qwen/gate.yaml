architectures: [Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
checkpoints:
  - names: [Qwen/Qwen3-8B]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        generation: {chat_template_kwargs: {enable_thinking: false}}
        score: 0.81
        source: vllm-ascend's lm-eval gate; 5-shot, multi-turn chat, thinking off
    acceptance:
      eagle3:
        ranges: [[0.55, 0.95], [0.28, 0.85], [0.1, 0.75]]
        source: >-
          vllm-ascend's test of RedHatAI/Qwen3-8B-speculator.eagle3 (0.68, 0.40 and 0.18),
          widened for other prompts
  - names: [Qwen/Qwen3-30B-A3B]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: strict-match
        shots: 5
        score: 0.89
        source: vllm-ascend's lm-eval gate; 5-shot, no chat template
  - names: [Qwen/Qwen3-235B-A22B]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        chat: true
        context: 16384
        generation: {max_gen_toks: 15360, temperature: 0.6, top_p: 0.95, top_k: 20, until: []}
        score: 0.95
        slack: 0.02
        source: vllm-ascend's nightly baseline for the W8A8 model; AISBench, gsm8k-lite, 0-shot chat
        source_scheme: w8a8
  - names: [Qwen/Qwen3-0.6B-Base]
    tasks:
      - &base
        task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 4
        generation: {max_gen_toks: 512}
        score: 0.5959
        slack: 0.04
        source: the Qwen3 technical report; its own prompts, 4-shot, chain of thought
  - names: [Qwen/Qwen3-8B-Base]
    tasks: [{<<: *base, score: 0.8984}]
  - names: [Qwen/Qwen3-30B-A3B-Base]
    tasks: [{<<: *base, score: 0.9181}]
  - names: [Qwen/Qwen2.5-7B]
    tasks: [{<<: *base, score: 0.8536}]
