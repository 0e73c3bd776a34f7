"""Real processes on this machine, over gloo."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from runs import column, events, sets, started, summary, wait_for_update
from safetensors.torch import load_file

ON_CPU = ("--device", "cpu")


def children_of(process):
    path = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    if not path.exists():
        pytest.skip("needs Linux's /proc to find the ranks")
    return [int(pid) for pid in path.read_text().split()]


def run_ranks(count, script, *arguments):
    """Run a script of this folder as ``count`` ranks."""
    shared = {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    line = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    ranks = [
        subprocess.Popen(
            line,
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        messages = [rank.communicate(timeout=400)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * count, "\n".join(message[-3000:] for message in messages)


CASES = {
    "fp32": [],
    "fp16": ["train.accumulate=2", "train.ema_decay=0.8", "train.subword_dropout=0.1"],
    "amp": ["optimizer.name=lamb"],
    "bf16": ["optimizer.name=lamb", "train.accumulate=3"],
    "amp-bf16": ["model.arch=transformer", "train.recompute=true"],
    "manual_fp16": ["precision.layers.classifier=fp32", "precision.layers.encoder.layers=bf16"],
}
DDP_CASES = {
    "fp16-pure": ["optimizer.sam_rho=0.05"],
    "fp16-lean": ["optimizer.balance=true"],
    "bf16-lean": ["train.accumulate=2"],
}


@pytest.mark.parametrize(("strategy", "count"), [("ddp", 3), ("fsdp", 2), ("pipeline", 2)])
def test_each_strategy_follows_one_process(cli, tiny, strategy, count):
    """Each epoch ends with a batch of one pair, so some ranks get none."""
    common = [
        "model.dropout=0",
        "train.max_updates=25",
        "optimizer.lr=0.003",
        "optimizer.grad_clip=1",
        "precision.init_scale=256",
    ]
    cases = CASES | (DDP_CASES if strategy == "ddp" else {})
    lines = {
        mode: ["train", str(tiny), *ON_CPU, "--precision", mode, *sets(*common, *own)] for mode, own in cases.items()
    }
    shared = sets(f"parallel.strategy={strategy}")
    run_ranks(
        count,
        "ranks_commands.py",
        *(shlex.join([*line, "--out", f"many-{mode}", *shared]) for mode, line in lines.items()),
    )
    for mode, line in lines.items():
        cli(*line, "--out", mode)
        assert summary(f"many-{mode}")["compute_types"] == summary(mode)["compute_types"]
        tolerance = 1e-3 if mode == "fp32" else 2e-2
        for key, kind in (("loss", "step"), ("grad_norm", "step"), ("tokens", "step"), ("loss", "validation")):
            assert column(f"many-{mode}", key, kind) == pytest.approx(column(mode, key, kind), rel=tolerance), (
                mode,
                key,
            )
    assert (
        cli("translate", "many-fp32", "--input", "many-fp32/test.src", *ON_CPU).out
        == Path("many-fp32/test.hyp").read_text()
    )


def test_a_checkpoint_resumes_under_any_other_strategy(cli, tiny):
    fixed = sets("model.dropout=0", "schedule.updates=20", "optimizer.lr=0.003")
    cli("train", tiny, *ON_CPU, "--out", "unbroken", *fixed, *sets("train.max_updates=20"))
    cli("train", tiny, *ON_CPU, "--out", "run", *fixed, *sets("train.max_updates=4"))
    resume = "train --resume --out run --device cpu --set parallel.strategy={} --set train.max_updates={}"
    run_ranks(2, "ranks_commands.py", resume.format("fsdp", 8), resume.format("pipeline", 12), resume.format("ddp", 16))
    cli(*resume.format("ddp", 20).split())
    assert column("run", "processes", "start") == [1, 2, 2, 2, 1]
    assert column("run", "loss") == pytest.approx(column("unbroken", "loss"), rel=1e-4)


def test_small_moments_resume_exactly_when_sharded_and_under_another_strategy(cli, tiny):
    """One layer's rows are no whole blocks, and the ranks' shares of the others differ."""
    model = ("model.arch=transformer", "model.hidden_size=64", "model.feed_forward=67", "model.dropout=0")
    keys = sets(*model, "optimizer.moments=int8", "schedule.updates=9", "optimizer.lr=0.003")
    begin = shlex.join(["train", str(tiny), *ON_CPU, "--no-eval", *keys])
    step = "{} --out {} --set parallel.strategy={} --set train.max_updates={}".format
    resume = "train --resume --device cpu"
    for out, updates in (("alone", 9), ("moved", 3)):
        cli(*shlex.split(step(begin, out, "ddp", updates)))
    lines = [step(begin, "whole", "fsdp", 6), step(begin, "parts", "fsdp", 3), step(resume, "parts", "fsdp", 6)]
    lines += [step(resume, "moved", strategy, n) for strategy, n in (("fsdp", 5), ("pipeline", 7), ("ddp", 9))]
    run_ranks(2, "ranks_commands.py", *lines)
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert "int8_codes/encoder.0.expand.weight" in load_file("whole/checkpoints/attempt-00000006/optimizer.safetensors")
    assert column("moved", "loss") == pytest.approx(column("alone", "loss"), rel=5e-3)
    assert column("whole", "loss") == pytest.approx(column("alone", "loss")[:6], rel=5e-3)


def test_sharded_and_pipelined_runs_resume_exactly_through_skips(tiny):
    lines = []
    for strategy in ("fsdp", "pipeline"):
        options = sets(
            f"parallel.strategy={strategy}",
            "schedule.updates=10",
            "precision.init_scale=1e6",
            "precision.growth_interval=2",
        )
        line = shlex.join(["train", str(tiny), *ON_CPU, "--precision", "fp16", "--no-eval", *options])
        lines += [f"{line} --out {strategy}-whole", f"{line} --out {strategy} --set train.max_updates=5"]
        lines += [f"train --resume --device cpu --out {strategy} --set train.max_updates=12"]
    run_ranks(2, "ranks_commands.py", *lines)
    for strategy in ("fsdp", "pipeline"):
        assert summary(strategy)["skipped"] > 0
        assert summary(strategy)["weights_sha256"] == summary(f"{strategy}-whole")["weights_sha256"]


def test_the_wrappers_serve_a_users_own_distributed_loop():
    run_ranks(2, "ranks_wrappers.py")


def test_a_killed_rank_and_a_sigterm_each_leave_a_run_that_resumes_exactly(tiny):
    line = (
        "train",
        tiny,
        *ON_CPU,
        "--precision",
        "fp16",
        "--nproc",
        2,
        *sets("train.max_updates=70", "train.checkpoint_every=5"),
    )
    with started(*line, "--out", "run") as launcher:
        wait_for_update(launcher, "run", 7)
        os.kill(children_of(launcher)[1], signal.SIGKILL)
        _, message = launcher.communicate(timeout=60)
    assert launcher.returncode == 1 and "Process 1 was ended" in message and "Traceback" not in message
    resume = shlex.split(message.split("To go on: fpharness ")[1].splitlines()[0])

    with started(*resume) as launcher:
        wait_for_update(launcher, "run", len(events("run", "step")) + 2)
        launcher.terminate()
        _, message = launcher.communicate(timeout=60)
    assert launcher.returncode == 143 and message.count("after saving") == 1

    run_ranks(2, "ranks_commands.py", shlex.join(resume), shlex.join(map(str, (*line, "--out", "unbroken"))))
    assert summary("run")["weights_sha256"] == summary("unbroken")["weights_sha256"]
    assert column("run", "update") == list(range(1, 71))


def test_two_torchrun_nodes_complete_a_run(tiny):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = ["-m", "fpharness", "train", tiny, *ON_CPU, "--precision", "amp", "--out", "run"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", *train], env=environment, stdout=subprocess.PIPE)
        for n in (0, 1)
    ]
    try:
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert [b"BLEU" in output for output in outputs] == [True, False]
    assert (summary("run")["updates"], summary("run")["hardware"]["processes"]) == (12, 2)


def test_a_pipeline_of_three_is_refused_before_training(cli, tiny, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "two stages" in cli("train", tiny, *sets("parallel.strategy=pipeline"), status=2).err
