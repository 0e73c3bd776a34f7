import copy

import pytest
import torch
import transformers

from fpharness import wrap

IDS = torch.tensor([[5, 6, 7, 8, 1], [9, 4, 1, 0, 0]])
BATCH = {"input_ids": IDS, "attention_mask": IDS != 0, "labels": IDS}
SIZES = {"vocab_size": 16, "num_layers": 2, "d_model": 16, "d_ff": 32, "d_kv": 4, "num_heads": 4, "dropout_rate": 0.0}


def t5():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES, decoder_start_token_id=0))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


def wo_types(model):
    return {param.dtype for name, param in model.named_parameters() if ".wo." in name}


def test_a_models_own_list_is_a_default_and_is_said_when_used(caplog):
    wrap(torch.nn.Sequential(model := t5()), "fp16")
    assert wo_types(model) == {torch.float32} and model.shared.weight.dtype == torch.float16
    assert caplog.messages == [
        "Keeping wo in FP32 (4 in all), by the model's own list. --layer or layers= overrides it."
    ]
    wrap(model := t5(), "fp16", layers={"*.wo": "fp16"})
    wrap(t5(), "fp32")
    assert wo_types(model) == {torch.float16} and len(caplog.messages) == 1


@pytest.mark.parametrize(("mode", "tolerance"), [("fp16", 3e-3), ("amp", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("build", [t5, llama])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_losses_follow_fp32_and_generate_works(build, mode, tolerance, checkpointing, caplog):
    losses, original = {}, build().train()
    for name in ("fp32", mode):
        model = copy.deepcopy(original)
        if checkpointing:
            model.gradient_checkpointing_enable()
        wrapper = wrap(model, name, loss_scale=64)
        optimizer = torch.optim.AdamW(wrapper.parameters())
        losses[name] = [wrapper.step(model(**BATCH, use_cache=False).loss, optimizer).loss for _ in range(4)]
    assert losses[mode] == pytest.approx(losses["fp32"], rel=tolerance)
    assert "overflows" not in caplog.text
    assert len(model.eval().generate(IDS[:1], max_new_tokens=2)) == 1
