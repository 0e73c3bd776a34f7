"""``with_eole.py BATCHES SETTINGS`` runs eole's trainer in turns, with our batches in place of its data loader."""

import json
import os
import sys
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from eole import train_single
from eole.config.run import TrainConfig

TURN_TOKENS = 25_000
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


def batches() -> Iterator[tuple[dict[str, Any], int]]:
    updates = cycle(torch.load(sys.argv[1]))
    for _ in sys.stdin:
        tokens = 0
        while tokens < TURN_TOKENS:
            for source, target in next(updates):
                lengths = {"srclen": source.count_nonzero(1), "tgtlen": target.count_nonzero(1)}
                tokens += sum(int(side.sum()) for side in lengths.values())
                origins = {"cid": ["corpus"] * len(source), "cid_line_number": list(range(len(source)))}
                unused = {"images": None, "prefix_len": None, "left_pad": False, "sco": torch.ones(len(source))}
                yield {"src": source, "tgt": target, **lengths, **origins, **unused}, 0
        replies.write(f"{tokens}\n")
    os._exit(0)


if __name__ == "__main__":
    train_single.build_dynamic_dataset_iter = lambda *_, task, **__: batches() if task == "train" else None
    train_single.main(TrainConfig(**json.loads(sys.argv[2])), -1)
