import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import events, summary
from toys import CPU_MODES, flat, mlp, mse, sgd
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from fpharness import Run, wrap
from fpharness.errors import InputError
from fpharness.integrations.transformers import attach

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(42)[:, None] + torch.arange(16)) % 32]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its precision for the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer(**settings):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=32, n_positions=16))
    usual = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 4}
    usual |= {"gradient_accumulation_steps": 2, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    args = TrainingArguments("trainer", use_cpu=True, report_to="none", **usual | settings)
    return Trainer(model, args, train_dataset=ROWS[:32], eval_dataset=ROWS[32:])


def logged(trained, key):
    return [entry[key] for entry in trained.state.log_history if key in entry]


def test_in_fp32_an_attached_trainer_equals_a_plain_one_with_the_runs_seed():
    with Run("run", seed=7) as run:
        attach(ours := trainer(), run)
        ours.train()
    (theirs := trainer(seed=7)).train()
    assert torch.equal(flat(ours.model.parameters()), flat(theirs.model.parameters()))
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in events("run", "step")] == pytest.approx(logged(theirs, key), rel=1e-3)
    assert events("run", "validation")[-1]["loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("mode", [*CPU_MODES[1:], "bf16-cast", "fp8"])
def test_each_mode_follows_fp32_and_counts_as_the_same_experiment(mode):
    def trained(mode):
        with Run(mode, precision=mode) as run:
            attach(each := trainer(), run)
            each.train()
        return events(mode, "validation")[-1]["loss"], run._evidence.evidence()

    (loss, evidence), (expected, baseline) = trained(mode), trained("fp32")
    assert loss != expected == pytest.approx(loss, rel=0.02)
    assert evidence.script.optimizers == baseline.script.optimizers and summary(mode)["status"] == "finished"


def test_a_skip_pauses_the_scheduler_and_a_checkpoint_keeps_the_scale():
    def trained(name, **options):
        with Run(name, precision="fp16") as run:
            attach(each := trainer(max_steps=8, save_strategy="steps", save_steps=5), run, loss_scale=2**20)
            each.train(**options)
        return flat(each.model.parameters())

    whole = trained("whole")
    assert events("whole", "skip") and events("whole", "step")[0]["lr"] == 0.01
    assert torch.equal(trained("resumed", resume_from_checkpoint="trainer/checkpoint-5"), whole)


def test_what_would_override_the_runs_precision_is_refused():
    several_gpus = trainer()
    several_gpus.args._n_gpu = 2
    with pytest.raises(InputError, match=r"DataParallel.*torchrun"):
        attach(several_gpus, Run("run"))
    with pytest.raises(InputError, match="Turn off fp16 and bf16"):
        attach(trainer(bf16=True), Run("run"))


@pytest.mark.parametrize("mode", ["fp32", "fp16", "mxfp8"])
@pytest.mark.parametrize("wrapped_first", [True, False])
def test_accelerates_own_precision_does_not_override_the_mode(mode, wrapped_first):
    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), mlp()
    with Run("run", precision=mode) as run:
        if wrapped_first:
            run.wrap(model)
        model, optimizer = accelerator.prepare(model, sgd(model))
        if not wrapped_first:
            run.wrap(model)
        accelerator.backward(loss := mse(model))
        optimizer.step()
    wrapper = wrap(alone := mlp(), mode)
    assert wrapper.step(mse(alone), sgd(alone)).loss == loss.item() == events("run", "step")[0]["loss"]
    assert torch.equal(flat(model.parameters()), flat(alone.parameters()))
