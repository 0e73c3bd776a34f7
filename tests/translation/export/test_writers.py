"""Each format computes the log-probabilities of the model that it was written from."""

import ctranslate2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM

from fpharness.translation.data.tokenizers.learnt import train_tokenizer
from fpharness.translation.export.writers import to_onnx
from fpharness.translation.export.writers.portable import PortableModel
from fpharness.translation.export.writers.to_ctranslate2 import write_ctranslate2
from fpharness.translation.export.writers.to_transformers import write_transformers
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.search.settings import SearchSettings

TRANSFORMERS = {
    "post-norm": {"arch": "transformer", "hidden_size": 16, "layers": 2, "heads": 2, "feed_forward": 24},
    "pre-norm": {"arch": "transformer", "hidden_size": 16, "layers": 3, "decoder_layers": 1, "pre_norm": True},
    "odd-size": {"arch": "transformer", "hidden_size": 15, "layers": 1, "heads": 3},
}
GNMTS = {
    "additive": {"hidden_size": 12, "layers": 4},
    "dot": {"hidden_size": 12, "layers": 3, "attention": "dot", "tie_classifier": True, "embedding_scale": 8}
    | {"first_residual": 2, "output_layer": True},
    "shortcuts": {"hidden_size": 12, "layers": 2, "attention": "dot", "output_layer": True, "shortcuts": True},
    "additive-shortcuts": {"hidden_size": 12, "layers": 3, "shortcuts": True},
}
SOURCES = ["a dog sees the cat", "cats", "the old dog " * 30]
TARGET = "der Hund sieht " * 8


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = train_tokenizer([*SOURCES, TARGET], 291)
    assert len(tokenizer) % 8  # so that the model pads its vocabulary
    return tokenizer


def case(keys, tokenizer):
    """Return a model, a padded source, a target, and the log-probabilities [B, T, V] of the unpadded vocabulary."""
    settings = ModelSettings(**keys)
    model = build_model(settings, len(tokenizer)).eval().requires_grad_(False)
    for weight in model.parameters():  # a new model's norms and biases are all alike, and would hide a mix-up
        weight += 0.2 * torch.randn_like(weight)
    source = pad_sequence([*map(torch.tensor, tokenizer.encode(SOURCES))], batch_first=True)
    target = torch.tensor(tokenizer.encode([TARGET] * len(SOURCES)))
    logits = model.classifier(model.decode(model.encode(source), source, target[:, :-1]))
    return PortableModel.of(model, settings, tokenizer), source, target, logits[:, :, : len(tokenizer)].log_softmax(2)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_ctranslate2_adds_its_own_start_and_end_and_scores_as_we_do(name, tokenizer, tmp_path):
    model, _, target, expected = case(TRANSFORMERS[name], tokenizer)
    write_ctranslate2(model, tmp_path)
    bare = [[model.pieces[i] for i in ids[1:-1]] for ids in tokenizer.encode([*SOURCES, TARGET])]
    results = ctranslate2.Translator(str(tmp_path)).score_batch(bare[:-1], bare[-1:] * len(SOURCES))
    found = torch.tensor([result.log_probs for result in results])
    torch.testing.assert_close(found, expected.gather(2, target[:, 1:, None])[:, :, 0], atol=1e-4, rtol=0)


def test_quantizing_leaves_the_model_in_memory_as_it_was(tokenizer, tmp_path):
    model = case(TRANSFORMERS["post-norm"], tokenizer)[0]
    before = {name: array.copy() for name, array in model.weights.items()}
    write_ctranslate2(model, tmp_path, "int8")
    assert all((model.weights[name] == array).all() for name, array in before.items())


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_loads_our_position_table_and_scores_as_we_do(name, tokenizer, tmp_path):
    model, source, target, expected = case(TRANSFORMERS[name], tokenizer)
    write_transformers(model, SearchSettings(), tmp_path)
    stock = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    logits = stock(source, source != 0, decoder_input_ids=target[:, :-1]).logits
    torch.testing.assert_close(logits.log_softmax(2), expected, atol=1e-4, rtol=0)


def onnx_log_probs(folder, source, target):
    def run(session, inputs):
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))

    for name in ("encoder", "decoder"):
        onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
    encoder, decoder = (onnxruntime.InferenceSession(folder / f"{name}.onnx") for name in ("encoder", "decoder"))
    state, steps = run(encoder, {"source": source.numpy()}), []
    for tokens in target[:, :-1].T.numpy():
        results = run(decoder, {"tokens": tokens, **state})
        state = {name: results.get(f"next_{name}", value) for name, value in state.items()}
        steps.append(results["log_probs"])
    return torch.from_numpy(np.stack(steps, 1))


@pytest.mark.parametrize("name", TRANSFORMERS | GNMTS)
def test_onnx_steps_through_any_batch_and_length_as_we_do(name, tokenizer, tmp_path):
    model, source, target, expected = case((TRANSFORMERS | GNMTS)[name], tokenizer)
    expected[:, :, [model.vocabulary.pad, model.vocabulary.start]] = -torch.inf
    to_onnx.write_onnx(model, tmp_path)
    torch.testing.assert_close(onnx_log_probs(tmp_path, source, target), expected, atol=1e-4, rtol=0)
    alone = source[1:2, : source[1].count_nonzero()]
    torch.testing.assert_close(onnx_log_probs(tmp_path, alone, target[:1, :3]), expected[1:2, :2], atol=1e-4, rtol=0)


def test_weights_too_large_for_one_onnx_file_lie_beside_it(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "LARGEST_INLINE", 0)
    model, source, target, expected = case(GNMTS["additive"], tokenizer)
    (folder := tmp_path / "out").mkdir()
    to_onnx.write_onnx(model, folder)
    moved = folder.rename(tmp_path / "moved")
    assert (moved / "decoder.onnx.data").stat().st_size > (moved / "decoder.onnx").stat().st_size
    torch.testing.assert_close(onnx_log_probs(moved, source, target)[:, :, 3:], expected[:, :, 3:], atol=1e-4, rtol=0)
