architectures: [LlamaForCausalLM]
parity: {limit: 2.5, fp8_as_int8_limit: 6}
false_alarm: 0.01
checkpoints:
  - names: [HuggingFaceTB/SmolLM2-135M-Instruct]
    tasks:
      - {task: lambada_openai, metric: acc, items: 600, context: 1024, score: 0.5, source: x}
      - {task: piqa, metric: acc, items: 400, context: 1024, score: 0.5, source: x}
      - {task: wikitext, metric: word_perplexity, items: 3, context: 1024, score: 0.5, source: x}
      - {task: gsm8k, metric: exact_match, filter: flexible-extract, shots: 2, items: 32, context: 1024, generation: {max_gen_toks: 128}, score: 0.5, source: x}
