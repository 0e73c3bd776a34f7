import contextlib
import copy
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import events, summary
from torch import nn

import fpharness
from fpharness import Run
from fpharness.errors import InputError

SCRIPT = Path(__file__).parents[1] / "script.py"
X, Y = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 4
BATCHES = torch.arange(64).split(8)


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 4))


def losses_of(model):
    return lambda rows: F.cross_entropy(model(X[rows]), Y[rows], reduction="none")


def held_out():
    return json.loads(Path("run/held-out-losses.json").read_text())


def train(wrapper, between=lambda: None, rate=0.01, epochs=1):
    optimizer, results = fpharness.Adam(wrapper.parameters(), rate), []
    for rows in BATCHES * epochs:
        results.append(wrapper.step(losses_of(wrapper.model)(rows).mean(), optimizer))
        between()
    return results


@pytest.mark.parametrize("mode", ["fp32", "fp16", "fp16-lean", "nvfp4"])
def test_logging_validating_and_advising_change_no_loss(mode):
    torch.manual_seed(1)
    plain = train(fpharness.wrap(network(), mode))
    with Run("run", precision=mode) as run:
        wrapper = run.wrap(model := network())

        def look():
            run.validate(losses_of(model), BATCHES[:2])
            if len(events("run", "step")) == 3:
                run.advise(losses_of(model), BATCHES[:2], modes=["fp8"])

        assert train(wrapper, look) == plain
    assert [event["loss"] for event in events("run", "step")] == [result.loss for result in plain if result.applied]


def test_it_seeds_all_three_generators_and_validation_leaves_them_alone():
    def draws():
        return random.random(), np.random.rand(), float(torch.rand(()))

    with Run("a", seed=5):
        network()
        first = draws()
    with Run("b", seed=5) as run:
        run.wrap(network())
        assert run.validate(lambda _: sum(draws()), [0]) == run.validate(lambda _: sum(draws()), [0])
        assert draws() == first
    with Run("c", seed=6):
        assert not {*draws()} & {*first}


def test_skips_scales_and_accumulation_are_logged_as_attempts():
    with Run("run", precision="fp16") as run:
        wrapper = run.wrap(model := network(), loss_scale=2**19)
        optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
        for rows in BATCHES:
            wrapper.step(losses_of(model)(rows[:4]).mean(), optimizer, update=False)
            wrapper.scale(losses_of(model)(rows[4:]).mean()).backward()
            results.append(wrapper.update(optimizer))
    skipped = [number for number, result in enumerate(results, 1) if result.skipped]
    assert (
        skipped
        and [event["attempt"] for event in events("run", "skip")]
        == [e["attempt"] for e in events("run", "scale")]
        == skipped
    )
    assert summary("run")["updates"] == len(events("run", "step")) == 8 - len(skipped)
    assert events("run", "gradients")[0]["layers"]["0"]["dtype"] == "float16"


def test_a_loop_that_steps_its_optimizers_itself_is_logged_once_an_update():
    with Run("run", precision="fp8") as run:
        run.wrap(model := network())
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model[:1], model[1:])]
        for rows in BATCHES:
            model.zero_grad()
            losses_of(model)(rows).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert [event["update"] for event in events("run", "step")] == [*range(1, 9)]
    assert events("run", "gradients")[0]["layers"]["4"]["rounding"]["gradients"]["error"] > 0.01


def test_two_models_count_their_own_updates_and_share_the_patterns(cli):
    with Run("run", precision="bf16", layers={"4": "fp32"}) as run:
        first, second = run.wrap(network()), run.wrap(nn.Sequential(nn.Linear(32, 4)))
        optimizer = torch.optim.SGD(second.parameters())
        train(first, lambda: second.step(losses_of(second.model)(BATCHES[0]).mean(), optimizer))
    assert [(event.get("model", 0), event["update"]) for event in events("run", "step")[:4]] == [
        (0, 1),
        (1, 1),
        (0, 2),
        (1, 2),
    ]
    types = summary("run")["compute_types"]
    assert (types["0"], types["4"], types["model 2: 0"]) == ("bfloat16", "float32", "bfloat16")
    cli("report", "run")
    with pytest.raises(InputError, match="matches no module"), Run("typo", layers={"haed": "bf16"}) as run:
        train(run.wrap(network()))


def test_validation_takes_each_form_of_loss_and_scores_the_same_weights_in_fp32():
    with Run("run", precision="mxfp4") as run:
        plain = copy.deepcopy(model := network()).eval()
        run.wrap(model)
        model[2].eval()
        each, modes = losses_of(model), [module.training for module in model]
        mean = run.validate(each, iter(BATCHES))
        assert [module.training for module in model] == modes
        assert held_out()["in_fp32"] == pytest.approx(losses_of(plain)(slice(None)).tolist(), abs=1e-5)
        assert mean == pytest.approx(np.mean(held_out()["own_precision"])) != np.mean(held_out()["in_fp32"])
        assert run.validate(lambda rows: each(rows).mean().item(), BATCHES) == pytest.approx(mean)
        assert run.validate(lambda rows: (each(rows).sum(), len(rows)), BATCHES) == pytest.approx(mean)
        assert run.validate(lambda rows: (rows * 2.0, rows), BATCHES) == 2 and len(held_out()["tokens"]) == 63
        assert run.validate(lambda batch: each(batch.pop("rows")), [{"rows": b} for b in BATCHES]) == mean
        run.validate(losses_of(copy.deepcopy(model)), BATCHES)
        assert held_out()["in_fp32"] is None
        for losses, batches, words in ((each, [], "no examples"), (lambda _: {"loss": 1}, [0], "returned a dict")):
            with pytest.raises(InputError, match=words):
                run.validate(losses, batches)


def test_a_running_run_has_a_report_and_other_commands_say_what_they_need(cli):
    with Run("run", precision="fp8") as run:
        train(run.wrap(network()))
        run.log(accuracy=torch.tensor(0.75))
        cli("report", "run")
    page = Path("report.html").read_text()
    assert "Not finished" in page and "accuracy" in page and "What rounding did" in page
    for command in ("translate run", "advise run", "replay run", "evaluate run", "train --resume --out run"):
        assert "the run of a script" in cli(*command.split(), status=2).err
    with pytest.raises(InputError, match="already holds a run"), Run("run"):
        pass
    with pytest.raises(InputError, match="not open"):
        run.log(late=1)


def test_an_exception_and_a_divergence_are_in_the_summary_even_if_the_script_catches_that(cli):
    with pytest.raises(KeyError), Run("failed") as run:
        train(run.wrap(network()))
        raise KeyError("mine")
    assert (summary("failed")["status"], summary("failed")["error"]) == ("failed", "KeyError: 'mine'")
    with Run("diverged") as run:
        wrapper = run.wrap(model := network())
        model[0].weight.data.fill_(math.nan)
        with pytest.raises(fpharness.NaNError):
            train(wrapper)
    assert summary("diverged")["status"] == "diverged" and len(events("diverged", "skip")) == 1
    for name, words in (("failed", "KeyError"), ("diverged", "infinite or NaN")):
        cli("report", name)
        assert words in Path("report.html").read_text()


def test_a_signal_is_in_the_summary_and_nothing_of_translation_was_imported():
    command = [sys.executable, "-X", "importtime", SCRIPT, "out=run", "hang"]
    with (
        Path("imports").open("w") as imports,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=imports) as child,
    ):
        assert child.stdout.readline() == b"waiting\n"
        child.send_signal(signal.SIGTERM)
    assert child.returncode == 128 + signal.SIGTERM
    assert [summary("run")[key] for key in ("status", "error", "updates")] == ["stopped", "Stopped by SIGTERM", 4]
    names = ("sacrebleu", "sentencepiece", "fpharness.translation")
    assert [name for name in names if name in Path("imports").read_text()] == []


def test_sigusr1_is_left_free_for_lightning_to_requeue_a_slurm_job():
    with Run(out="run"):
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL != signal.getsignal(signal.SIGTERM)


def test_two_processes_write_one_folder_and_agree_on_the_loss_and_the_advice():
    environment = os.environ | {"WORLD_SIZE": "2", "RENDEZVOUS": Path("meet").absolute().as_uri()}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, SCRIPT, "precision=bf16", "shards", "advise"]
    children = [subprocess.Popen(command, env=environment | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    first, second = (child.communicate(timeout=120)[0].split() for child in children)
    assert first == second and len(first) == 2 and not any(child.returncode for child in children)
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["updates"] == 41 and summary(folder)["hardware"]["processes"] == 2
    assert len(json.loads((folder / "held-out-losses.json").read_text())["tokens"]) == 100


def test_the_advice_narrows_as_the_margin_widens_and_is_a_plan_that_runs():
    with Run("run") as run:
        train(run.wrap(model := network()))
        strict, loose = (run.advise(losses_of(model), BATCHES, loss_margin=margin) for margin in (1e-12, 1e4))
        with pytest.raises(InputError, match="2 batches or more"):
            run.advise(losses_of(model), BATCHES[:1])
    assert (
        strict.precision == "fp32" and {*loose.layers} == {"0", "4"} and {*loose.layers.values()} <= {"mxfp4", "nvfp4"}
    )
    assert 0 < loose.predicted_rise < 5e3 and "All layers" in str(loose) and "token" not in str(loose)
    loose.save("plan.toml")
    assert tomllib.loads(Path("plan.toml").read_text()) == {
        "precision": {"mode": loose.precision, "layers": loose.layers}
    }
    with pytest.raises(InputError, match="the run's own"):
        loose.save("run/events.jsonl")
    with Run("again", precision=loose.precision, layers=loose.layers) as run:
        train(run.wrap(network()))
    assert summary("again")["compute_types"]["4"] == loose.layers["4"]


@pytest.mark.parametrize(
    ("mode", "options", "rate", "kinds"),
    [
        ("fp16", {}, 0.01, []),
        ("fp32", {}, 1e-9, ["not_learnt"]),
        ("fp32", {}, 100, ["exploded"]),
        ("fp16", {"scaler": fpharness.LossScaler(init_scale=2**-20, policy="static")}, 0.01, ["underflow"]),
    ],
)
def test_a_script_gets_the_alerts(mode, options, rate, kinds, caplog, cli):
    with Run("run", precision=mode) as run:
        train(run.wrap(network(), **options), rate=rate, epochs=8)
    cli("report", "run")
    assert [event["kind"] for event in events("run", "alert")] == kinds
    for event in events("run", "alert"):
        assert event["message"] in caplog.messages and event["message"][:30] in Path("report.html").read_text()


def test_a_loss_that_carries_a_state_or_changes_its_batch_is_scored_as_in_fp32():
    def mean_in(mode):
        with Run(mode, precision=mode) as run:
            run.wrap(model := network())
            seen = []

            def losses(batch):
                seen.append(batch)
                batch[0] *= 2
                return len(seen) + model(torch.from_numpy(batch[0])).sum(1) / 1000 + float(batch[0].sum())

            return run.validate(losses, [[np.ones((1, 32), "f")], [np.ones((1, 32), "f")]])

    assert mean_in("bf16") == pytest.approx(mean_in("fp32"), abs=1e-3)


def test_a_moving_average_is_validated_in_eval_mode_and_a_batch_may_be_one_strided_row():
    with Run("run") as run:
        average = torch.optim.swa_utils.AveragedModel(model := network())
        run.wrap(model)
        batches = [(rows[:, :-1], rows[:, -1]) for rows in torch.randn(9, 33).split(8)]
        found = [run.validate(lambda batch, net=net: net(batch[0]).sum(1), batches) for net in (average, model)]
    assert found[0] == found[1] and average.module[2].training


def test_a_mean_is_weighed_by_its_batch_and_two_losses_are_never_a_sum_and_a_count():
    with Run("run") as run:
        run.wrap(model := network())
        each, uneven = losses_of(model), torch.arange(8).split(3)
        exact = run.validate(each, uneven)
        assert run.validate(lambda rows: each(rows).mean(), uneven) == pytest.approx(exact)
        assert run.validate(
            lambda batch: each(batch["rows"]).mean()[None], [{"rows": r} for r in uneven]
        ) == pytest.approx(exact)
        assert run.validate(lambda rows: list(each(rows)), uneven) == pytest.approx(exact)
        assert run.validate(lambda rows: [each(rows).sum(), len(rows)], uneven) == pytest.approx(exact)
        refused = (
            (lambda rows: tuple(each(rows)), uneven, "no count"),
            (lambda rows: (each(rows), 2 * each(rows)), uneven, "no count"),
            (lambda rows: [1.0] * len(rows), uneven, "two losses"),
            (lambda rows: (1.0,) * len(rows), uneven, "only some batches"),
            (lambda rows: each(rows).mean(), [[0, 1, 2], [3]], "each example's loss"),
            (lambda batch: each(batch[0]).mean(), [(rows, X) for rows in uneven], "each example's loss"),
        )
        for losses, batches, words in refused:
            with pytest.raises(InputError, match=words):
                run.validate(losses, batches)


def test_a_generators_batches_are_scored_twice_and_few_are_kept():
    alive, most = weakref.WeakSet(), []

    def batches():
        for _ in range(50):
            alive.add(batch := torch.randn(4, 32))
            most.append(len(alive))
            yield batch

    with Run("run", precision="bf16") as run:
        run.wrap(model := network())
        run.validate(lambda batch: model(batch).square().mean(1), batches())
    assert max(most) < 5 and held_out()["in_fp32"] == pytest.approx(held_out()["own_precision"], rel=0.1)


def test_perturbed_weights_reach_no_logged_figure_and_are_put_back():
    with Run("run") as run:
        train(run.wrap(model := network()))
        calls = []
        run.validate(lambda rows: calls.append(rows) or losses_of(model)(rows), BATCHES)
        weights, called = copy.deepcopy(model.state_dict()), len(calls)
    assert called == len(BATCHES) < len(calls)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "plain"), [("bf16", True), ("bf16", False), ("fp16", False)])
def test_the_logged_norm_is_the_one_before_the_script_clips(mode, plain):
    with Run("run", precision=mode) as run:
        wrapper = run.wrap(model := network(), loss_scale=8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in BATCHES[:2]:
            loss = losses_of(model)(rows).sum()
            (loss if plain else wrapper.scale(loss)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step() if plain else wrapper.update(optimizer)
    assert events("run", "step")[0]["grad_norm"] == pytest.approx(float(norm), rel=1e-4)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_plain_loop_whose_weights_are_not_finite_has_diverged(steps):
    with contextlib.suppress(fpharness.NaNError), Run("run") as run:
        run.wrap(model := network())
        optimizer = torch.optim.SGD(model.parameters(), 1e38)
        for _ in range(steps):
            (100 * losses_of(model)(BATCHES[0]).sum()).backward()
            optimizer.step()
    assert (summary("run")["status"], summary("run")["updates"]) == ("diverged", min(steps, 2))


@pytest.mark.parametrize("plain", [True, False])
def test_a_model_that_is_cast_after_wrapping_is_refused(plain):
    with pytest.raises(ValueError, match="was cast to half"), Run("run", precision="bf16") as run:
        wrapper = run.wrap(model := nn.Linear(32, 4))
        loss, optimizer = model.bfloat16()(X).sum(), fpharness.Adam(model.parameters())
        (loss.backward(), optimizer.step()) if plain else wrapper.step(loss, optimizer)


@pytest.mark.parametrize(("gate", "alerts"), [(1e-14, 1), (0.0, 0), (1.0, 0)])
def test_gradients_that_underflow_to_zero_get_an_alert_and_true_zeros_do_not(gate, alerts):
    with Run("run", precision="fp16") as run:
        wrapper = run.wrap(model := nn.ModuleDict({"main": nn.Linear(32, 4), "side": nn.Linear(32, 4)}))
        loss = (model.main(X) + gate * model.side(X)).square().mean()
        wrapper.step(loss, torch.optim.SGD(model.parameters()))
    assert ["gradients of side underflow" in alert["message"] for alert in events("run", "alert")] == [True] * alerts


def test_a_script_with_our_adam_does_not_import_torchs_compiler(tmp_path):
    example = Path(__file__).parents[2] / "examples/gpt.py"
    command = [sys.executable, "-X", "importtime", example, "--updates", "2", "--precision", "fp16"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE)) & {"torch", "torch._dynamo"} == {"torch"}


@pytest.mark.parametrize("kept, expected", [(70, 70), (100, None)])
def test_the_update_of_a_restored_checkpoint_is_known_despite_skips_and_a_second_model(kept, expected):
    with fpharness.Run("run", precision="fp16") as run:
        models = [nn.Linear(4, 4), nn.Linear(4, 4)]
        for model in models:
            run.wrap(model, loss_scale=8)
        optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
        for attempt in range(101):
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                (model(torch.randn(8, 4)).square().mean() * (math.inf if attempt == 80 else 1)).backward()
                optimizer.step()
            if attempt + (attempt < 80) == kept:
                saved = copy.deepcopy(models[0].state_dict())
        models[0].load_state_dict(saved)
        run.validate(lambda x: models[0](x).square().mean(1), [torch.ones(2, 4)])
    assert summary("run")["skipped"] == 2
    assert json.loads(Path("run/evidence.json").read_text())["script"]["weights"].get("restored_from") == expected
