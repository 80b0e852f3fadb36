architectures: [LlamaForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
checkpoints:
  - names: [meta-llama/Llama-3.2-3B-Instruct]
    tasks:
      - task: gsm8k
        metric: exact_match
        filter: flexible-extract
        shots: 5
        chat: true
        score: 0.76
        source: vllm-ascend's lm-eval gate; 5-shot, multi-turn chat
  - names: [meta-llama/Llama-3.1-8B-Instruct]
    tasks:
      - task: gsm8k_cot
        metric: exact_match
        filter: flexible-extract
        shots: 8
        chat: true
        generation: {max_gen_toks: 1024}
        score: 0.845
        slack: 0.04
        source: Meta's model card; its own prompts, 8-shot, chain of thought
  - names: [HuggingFaceTB/SmolLM2-135M-Instruct]
    tasks:
      - task: piqa
        metric: acc_norm
        context: 512
        score: 0.663
        slack: 0.01
        source: its model card; lighteval, 0-shot
