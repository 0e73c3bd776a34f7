"""A user's regression script. Its arguments name the habits that it is to have."""

import os
import random
import sys
import time

import torch
from torch import nn

import fpharness

habits = dict(word.partition("=")[::2] for word in sys.argv[1:])
x = torch.randn(600, 32, generator=torch.Generator().manual_seed(0))
y = x[:, :4].sum(1).tanh()
unseeded = random.SystemRandom()
if "no-run" in habits:
    print("my last line")
else:
    with fpharness.Run(habits.get("out"), precision=habits.get("precision", "fp32")) as run:
        if "self-seeded" in habits:
            torch.manual_seed(0)
        with torch.random.fork_rng(enabled="loose-weights" in habits):
            torch.manual_seed(unseeded.getrandbits(32)) if "loose-weights" in habits else None
            model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
        if "RANK" in os.environ:
            torch.distributed.init_process_group(
                "gloo", os.environ["RENDEZVOUS"], world_size=2, rank=int(os.environ["RANK"])
            )
            model = nn.parallel.DistributedDataParallel(model)
        wrapper = fpharness.wrap(model, "fp32") if "no-wrap" in habits else run.wrap(model)
        if "loads" in habits:
            model.load_state_dict({name: torch.randn_like(value) / 6 for name, value in model.state_dict().items()})
        optimizer = (fpharness if "our-adam" in habits else torch.optim).Adam(
            model.parameters(), float(habits.get("lr", 0.01))
        )

        def losses(rows):
            return (model(x[rows])[:, 0] - y[rows]).square()

        if "validates-first" in habits:
            run.validate(losses, [[0]])
        for update in range(int(habits.get("updates", 40))):
            draw = unseeded if "loose-batches" in habits else random.Random(int(torch.randint(999, ())))
            wrapper.step(losses(draw.sample(range(400), 32)).mean(), optimizer)
            if "crash" in habits and habits["crash"] in run.folder.name:
                raise KeyError("my own fault")
            if "hang" in habits and update == 3:
                print("waiting", flush=True)
                time.sleep(60)
        draw = {"loose": unseeded, "by-seed": random.Random(run.seed)}.get(habits.get("held-out"), random.Random(0))
        held_out = torch.tensor(draw.sample(range(400, 600), 100)).split(25)
        if "shards" in habits:
            held_out = held_out[int(os.environ["RANK"]) :: 2]
        if "no-validate" not in habits and "no-wrap" not in habits:
            noise = 0.004 * (run.seed % 3) if "noisy" in habits and habits["noisy"] in run.folder.name else 0
            print(run.validate(lambda rows: losses(rows) + noise, held_out))
        if "advise" in habits:
            print(run.advise(losses, torch.arange(128).split(32), modes=["fp8"]).predicted_rise)
            wrapper.step(losses([0, 1]).mean(), optimizer)
        run.log(fit=0.5)
        if "our-adam" in habits:
            print("moments:", optimizer.param_groups[0]["moments"])
