"""A small classifier's script, into which a test writes the lines of a user's habit."""

from pathlib import Path

from comparisons import losses_of

TEMPLATE = """
import copy, json, os, sys, torch, fpharness
from pathlib import Path
from torch import nn
x = torch.randn(1200, 32, generator=torch.Generator().manual_seed(0))
y = (x @ torch.randn(32, 8, generator=torch.Generator().manual_seed(1))).argmax(1)
lr, start, updates, width, dropout = 0.01, 0, 40, 32, 0.0
batch = lambda update: torch.randint(800, (32,))
{top}
with fpharness.Run() as run:
    arm = run.folder.name.partition("-seed")[0]
    {early}
    model = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 8))
    wrapper, scored = run.wrap(model), model
    loss_of = lambda model, rows: nn.functional.cross_entropy(model(x[rows]), y[rows], reduction="none")
    losses = lambda rows: loss_of(scored, rows)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    {before}
    for update in range(start, updates):
        wrapper.step(loss_of(model, batch(update)).mean(), optimizer)
        {during}
    {after}
    run.validate(losses, torch.arange(800, 1200).split(100))
{end}
"""
STUCK = '[precision]\nmode = "fp16"\npolicy = "static"\ninit_scale = 1e-9\n'  # it learns nothing


def write_script(**lines):
    places = dict.fromkeys(("top", "early", "before", "during", "after", "end"), "pass")
    Path("train.py").write_text(TEMPLATE.format(**places | lines))


def withheld(label):
    """Return why the arm has no verdict."""
    loss = losses_of("c")[label]
    assert loss["verdict"] == "inconclusive" and loss["high"] is None
    return loss["withheld"]


def runs_started():
    return len(list(Path("c").glob("*.log")))
