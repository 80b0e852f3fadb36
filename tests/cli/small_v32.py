"""The quantize command's driver, once msmodelslim's V3.2 adapter is told a miniature's sizes.

The adapter ignores config.json and builds the full-size model. This runs in the tool's environment.
"""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import torch
from msmodelslim.model.deepseek_v3_2 import model, model_adapter

config = json.loads(Path(sys.argv[sys.argv.index("--model_path") + 1], "config.json").read_text())


class Small(model.ModelArgs):
    def __setattr__(self, key, value):
        super().__setattr__(key, config[key] + 1 if (key, value) == ("num_hidden_layers", 62) else value)


class Gate(model.Gate):
    def __init__(self, args):
        super().__init__(args)  # which gives it a bias at hidden size 7168 only
        self.e_score_correction_bias = torch.nn.Parameter(torch.zeros(len(self.weight), dtype=torch.float32))


sizes = {field.name: config[field.name] for field in dataclasses.fields(Small) if field.name in config}
model.Gate = Gate
model_adapter.ModelArgs = lambda: Small(
    **sizes,
    max_batch_size=1,
    max_seq_len=config["max_position_embeddings"],
    rope_factor=config["rope_scaling"]["factor"],
    original_seq_len=config["rope_scaling"]["original_max_position_embeddings"],
)
runpy.run_path(str(Path(__file__).parents[2] / "ascend_zoo/cli/quantize/driver.py"), run_name="__main__")
