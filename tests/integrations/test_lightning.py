import math
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from runs import events, summary
from torch import nn
from toys import CPU_MODES, batch, flat, mlp, mse

from fpharness import Adam, Run, wrap
from fpharness.integrations.lightning import Precision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
BATCHES = [batch(seed) for seed in range(8)]


def optimizer_and_schedule(model):
    optimizer = Adam(model.parameters(), 0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1].float())

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(model, plugin, batches=BATCHES, ckpt_path=None, **options):
    trainer = lightning.Trainer(accelerator="cpu", plugins=plugin, barebones=True, **{"max_epochs": 1} | options)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("mode", [*CPU_MODES, "bf16-cast", "fp8-delayed", "nvfp4"])
def test_the_plugin_accumulates_clips_and_skips_like_a_handwritten_loop(mode):
    fit(
        model := Regression(),
        Precision(mode, loss_scale=2**19),
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        max_epochs=3,
    )
    wrapper = wrap(own := Regression(), mode, loss_scale=2**19)
    optimizer, schedule = optimizer_and_schedule(own)
    skips = 0
    for number, (inputs, targets) in enumerate(BATCHES * 3, 1):
        with wrapper.compute():
            loss = own.training_step((inputs, targets.bfloat16() if mode == "bf16-cast" else targets))
        wrapper.scale(loss / 2).backward()
        if number % 2 == 0:
            nn.utils.clip_grad_norm_(own.parameters(), 0.5)
            skips += wrapper.update(optimizer, schedule).skipped
    assert 0 < skips < 8 if wrapper.plan.scaled else not skips
    assert torch.equal(flat(model.parameters()), flat(own.parameters()))


@pytest.mark.parametrize("mode", ["fp16", "fp16-pure", "fp8-delayed"])
def test_a_checkpoint_resumes_exactly(mode):
    def plugin():
        return Precision(mode, loss_scale=2**18, dls_upscale_interval=5)

    fit(whole := Regression(), unbroken := plugin(), max_epochs=2)
    fit(Regression(), plugin()).save_checkpoint("half.ckpt")
    fit(resumed := Regression(), second := plugin(), ckpt_path="half.ckpt", max_epochs=2)
    assert torch.equal(flat(resumed.parameters()), flat(whole.parameters()))
    assert second.state_dict()["scaler"] == unbroken.state_dict()["scaler"]


def test_a_run_gets_the_losses_and_the_skip():
    spoilt = [*BATCHES[:2], (BATCHES[2][0] * math.inf, BATCHES[2][1]), *BATCHES[3:]]
    with Run("run", precision="fp16") as run:
        fit(model := Regression(), Precision(run, loss_scale=64), spoilt)
        run.validate(model.training_step, BATCHES)
    steps = events("run", "step")
    assert [step["lr"] for step in steps] == pytest.approx([0.01 * 0.9**update for update in range(7)])
    assert steps[0]["loss"] == pytest.approx(mse(mlp()).item(), rel=0.01)
    assert [skip["attempt"] for skip in events("run", "skip")] == [3] and summary("run")["status"] == "finished"


class TakingTurns(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[place].parameters(), 0.1) for place in (0, 2)]


class SteppingTogether(TakingTurns):
    def training_step(self, batch):
        self.manual_backward(Regression.training_step(self, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16"])
@pytest.mark.parametrize("kind", [TakingTurns, SteppingTogether])
def test_manual_optimization_follows_fp32(mode, kind):
    fit(ours := kind(), Precision(mode, loss_scale=64))
    fit(theirs := kind(), None)
    moved = (flat(theirs.parameters()) - flat(mlp().parameters())).norm()
    assert 0 < (flat(ours.parameters()) - flat(theirs.parameters())).norm() < 0.02 * moved


TWO_PROCESSES = """
import lightning, torch, fpharness
from fpharness.integrations.lightning import Precision

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

run, model = fpharness.Run("run", precision="fp16").start(), Model()
options = dict(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer = lightning.Trainer(plugins=Precision(run, loss_scale=64), **options)
trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([[1.0], [3.0]])))
assert model.layer.weight.item() == -2
"""


def test_two_processes_average_their_gradients_and_write_one_run():
    Path("train.py").write_text(TWO_PROCESSES)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert events("run", "start")[0]["processes"] == 2 and summary("run")["status"] == "finished"
