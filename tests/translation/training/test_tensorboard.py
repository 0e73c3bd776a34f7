import pytest
from runs import column, sets
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_mirrors_the_log(cli, tiny):
    cli("train", tiny, "--out", "run", *sets("train.tensorboard=true"))
    board = EventAccumulator("run/tensorboard").Reload()
    assert [scalar.value for scalar in board.Scalars("train/loss")] == pytest.approx(column("run", "loss"))
