"""The reference GNMT of tests/golden, under our parameter names."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings

FOLDER = Path(__file__).parent / "golden"
FACTS = json.loads((FOLDER / "gnmt.json").read_text())
TENSORS = load_file(FOLDER / "gnmt.safetensors")

RENAMES = {
    r"encoder.embedder": "embedding",
    r"encoder.rnn_layers.0.(\w+)_reverse": r"encoder.leftward.\1",
    r"encoder.rnn_layers.0": "encoder.rightward",
    r"encoder.rnn_layers.(\d)": lambda match: f"encoder.layers.{int(match[1]) - 1}",
    r"decoder.att_rnn.rnn": "decoder.layers.0",
    r"decoder.rnn_layers.(\d)": lambda match: f"decoder.layers.{int(match[1]) + 1}",
    r"decoder.att_rnn.attn": "decoder.attention",
    r"linear_att": "v",
    r"linear_q": "query",
    r"linear_k": "key",
    r"normalize_scalar": "gain",
    r"normalize_bias": "bias",
    r"decoder.classifier.classifier": "classifier",
}


def renamed(prefix):
    tensors = {}
    for name, tensor in TENSORS.items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
    return tensors


def golden_model():
    model = build_model(ModelSettings(hidden_size=24, layers=4, dropout=0), 24)
    model.load_state_dict(renamed("weight/"))
    return model


def golden_loss(model):
    target = TENSORS["target"]
    likelihood, smoothing = model(TENSORS["source"], target, torch.nonzero(target[:, 1:].flatten())[:, 0])
    return 0.9 * likelihood + 0.1 * smoothing


def error(ours, theirs):
    """The largest difference over the largest reference magnitude."""
    return float((ours.detach() - theirs).abs().max() / theirs.abs().max())
