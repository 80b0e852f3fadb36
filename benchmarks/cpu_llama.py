"""llama.cpp as a peer for cpu.py, which runs this file in an environment that has llama-cpp-python and gguf.

It answers each line of JSON on stdin, [weights' type, flash attention, prompts, tokens wanted], with the
seconds taken and the tokens. It calls the C API, so requests share each batch and no server is in the way.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
import safetensors


def write_gguf(folder: Path, kind: str, path: Path) -> None:
    """A Llama checkpoint in bf16, without its tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in sorted(safetensors.deserialize((folder / "model.safetensors").read_bytes())):
        bits = np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(stored["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        encoding = gguf.GGMLQuantizationType[kind.upper() if values.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=[".weight"]),
            gguf.quantize(values, encoding),
            raw_dtype=encoding,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(model: Any, flash: bool, prompts: list[list[int]], wanted: int, threads: int) -> tuple:
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = len(prompts), len(prompts) * (len(prompts[0]) + wanted)
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type, settings.no_perf = int(flash), True
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(sum(map(len, prompts)), 0, 1)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(rows: list[list[int]], start: int) -> list[list[int]]:
        count = len(rows[0])
        batch.n_tokens = len(rows) * count
        for index in range(batch.n_tokens):
            row, offset = divmod(index, count)
            batch.token[index], batch.pos[index] = rows[row][offset], start + offset
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, offset == count - 1
        if code := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(rows), vocabulary))
        return logits.argmax(1)[:, None].tolist()

    step(prompts if wanted > 1 else [prompts[0][:512]], 0)  # touches the new context's memory
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    began = time.perf_counter()
    steps = [step(prompts, 0)]
    for position in range(len(prompts[0]), len(prompts[0]) + wanted - 1):
        steps.append(step(steps[-1], position))
    seconds = time.perf_counter() - began
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return seconds, np.concatenate(steps, 1).tolist()


def main(folder: str, scratch: str, threads: str) -> None:
    llama.llama_backend_init()
    models = {}
    for line in sys.stdin:
        kind, flash, prompts, wanted = json.loads(line)
        if kind not in models:
            write_gguf(Path(folder), kind, path := Path(scratch, f"{kind}.gguf"))
            models[kind] = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        print(json.dumps(generate(models[kind], flash, prompts, wanted, int(threads))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
