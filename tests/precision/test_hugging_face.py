import copy

import pytest
import torch
import transformers
from toys import flat

from fpharness import wrap
from fpharness.precision.diagnostics.probe import Probe

IDS = torch.tensor([[5, 6, 7, 8, 1], [9, 4, 1, 0, 0]])
BATCH = {"input_ids": IDS, "attention_mask": IDS != 0, "labels": IDS}
SIZES = {"vocab_size": 16, "num_layers": 2, "d_model": 16, "d_ff": 32, "d_kv": 4, "num_heads": 4, "dropout_rate": 0.0}


def t5():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES, decoder_start_token_id=0))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


def wo_types(model):
    return {layer(torch.ones(32)).dtype for name, layer in model.named_modules() if name.endswith(".wo")}


def test_a_models_own_list_is_the_default_and_gives_a_warning(caplog):
    model = t5()
    caplog.clear()  # transformers logs as it is imported
    wrap(torch.nn.Sequential(model), "fp16", fp32_outputs=False)
    assert wo_types(model) == {torch.float32} and model.shared(IDS).dtype == torch.float16
    assert caplog.messages == [
        "Keeping wo in FP32 (4 in all), by the model's own list. --layer or layers= overrides it."
    ]
    wrap(model := t5(), "fp16", layers={"*.wo": "fp16"}, fp32_outputs=False)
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


def mixtral(experts):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config)
    model.set_experts_implementation(experts)
    return model


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    ("mode", "ran_in", "errors"), [("amp-bf16", None, (1e-3, 0.02)), ("mxfp4", "mxfp4", (0.05, 1))]
)
def test_a_mixtures_experts_run_in_the_mode(experts, mode, ran_in, errors, caplog):
    model, seen = mixtral(experts), []
    layer = model.model.layers[0].mlp.experts
    plain = copy.deepcopy(layer)
    layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs, output]))
    caplog.clear()
    wrapper = wrap(model, mode)
    with (probe := Probe()).watching(model):
        assert wrapper.step(model(**BATCH).loss, torch.optim.SGD(model.parameters(), 0)).applied
    expected = plain(*(each.float() if each.is_floating_point() else each for each in seen[0]))
    assert errors[0] < (seen[1] - expected).norm() / expected.norm() < errors[1]
    assert ran_in in (None, probe.layers()["model.layers.0.mlp.experts"].dtype) and not caplog.messages


def test_generate_follows_the_plan_in_the_encoder_too():
    wrap(model := t5().eval(), "mxfp4")
    made = model.generate(IDS[:1], max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        expected = model(input_ids=IDS[:1], decoder_input_ids=made.sequences[:, :1]).logits[:, 0]
    torch.testing.assert_close(made.logits[0], expected, rtol=0, atol=0.01 * expected.abs().max())


def test_the_trainer_of_transformers_trains_a_wrapped_model_as_it_does_in_fp32(tmp_path):
    rows, original, moves = [{name: rows[i % 2] for name, rows in BATCH.items()} for i in range(16)], llama(), {}
    for mode in (None, "bf16"):
        model = copy.deepcopy(original)
        if mode:
            wrap(model, mode)
        options = {"max_steps": 6, "learning_rate": 2e-5, "gradient_accumulation_steps": 2, "save_steps": 6}
        settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **options)
        transformers.Trainer(model, settings, train_dataset=rows).train()
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
        moves[mode] = flat(saved.parameters()) - flat(original.parameters())
    assert 0 < (moves["bf16"] - moves[None]).norm() < 0.1 * moves[None].norm()
