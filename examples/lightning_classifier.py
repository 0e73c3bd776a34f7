"""Trains a small classifier with Lightning. It needs `pip install lightning`.

fpharness compare --precision fp32,fp16,fp8 -- python examples/lightning_classifier.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fpharness
from fpharness.integrations.lightning import Precision


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 16))

    def losses(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = (part.to(self.device) for part in batch)
        return F.cross_entropy(self.layers(inputs), labels, reduction="none")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.losses(batch).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


# The labels follow a fixed random rule, with noise.
generator = torch.Generator().manual_seed(0)
inputs, rule, noise = (torch.randn(shape, generator=generator) for shape in ((20000, 64), (64, 16), (20000, 16)))
labels = (inputs @ rule + 4 * noise).argmax(1)
train = DataLoader(TensorDataset(inputs[:16000], labels[:16000]), batch_size=128, shuffle=True)
held_out = DataLoader(TensorDataset(inputs[16000:], labels[16000:]), batch_size=500)

run = fpharness.Run().start()
model = Classifier()
trainer = lightning.Trainer(plugins=Precision(run), max_epochs=1, gradient_clip_val=1.0, barebones=True)
trainer.fit(model, train)
print(f"Held-out loss {run.validate(model.losses, held_out):.4f}, in {run.folder}")
