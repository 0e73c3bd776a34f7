import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from comparisons import edit_json, losses_of, modes_of, result_of, scripts_in_this_process
from runs import contents, started, summary

from fpharness.errors import InputError, RunError
from fpharness.observer import SILENT
from fpharness.translation.data.hub import locate_model

SCRIPT = Path(__file__).parents[1] / "script.py"
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def compare(cli):
    shutil.copy(SCRIPT, "train.py")

    def call(options, habits="", status=0):
        with scripts_in_this_process():
            return cli(
                "compare", "--out", "c", *options.split(), "--", "python", "train.py", *habits.split(), status=status
            )

    return call


def test_a_regression_gets_verdicts_in_its_own_unit(compare):
    Path("tiny.toml").write_text('[precision]\nmode = "fp16"\npolicy = "static"\ninit_scale = 1e-8\n')
    out = compare("--precision fp32,control,bf16,tiny.toml", "loads").out
    found = losses_of("c")
    assert [loss["verdict"] for loss in found.values()] == ["baseline", "no_worse", "no_worse", "worse"]
    assert 0 < abs(found["control"]["difference"]) < 1e-5 and "harm was done in training" in found["tiny"]["reason"]
    rises = [
        summary(f"c/bf16-seed{n}")["validation_loss"] - summary(f"c/fp32-seed{n}")["validation_loss"] for n in "123"
    ]
    assert found["bf16"]["by_seed"] == pytest.approx(rises)
    assert all(arm["unpaired"] is None for arm in modes_of("c").values()) and modes_of("c")["bf16"]["memory_ratio"]
    page = re.sub(r'src="data:[^"]*"', "", Path("c/report.html").read_text())
    for text in (out, page, Path("c/comparison.md").read_text()):
        assert not re.search(r"(?i)token|perplexity|bleu|\bnats\b|sentence", text)
        assert "underflow" in text and "fit" in text and "Updates per second" in text


WITHOUT_TRANSLATION = """
import sys
from fpharness.cli.main import run
options = "--precision fp32,arm.toml --seeds 1 --seed 4 --layer 2=fp32 --set precision.growth_interval=5 --out c"
assert run(["compare", *options.split(), "--", sys.executable, "train.py", "updates=3"]) == 0
assert run(["report", "c"]) == run(["report", "c/fp32-seed4", "c/arm-seed4"]) == 0
print([name for name in sys.modules if name.startswith(("fpharness.translation", "torch"))])
"""


def test_comparing_a_script_and_reporting_on_it_import_neither_translation_nor_torch():
    shutil.copy(SCRIPT, "train.py")
    Path("arm.toml").write_text('precision.mode = "fp16"')
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRANSLATION], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "[]"
    assert "--set seed=4 --set precision.growth_interval=5" in Path("c/report.html").read_text()


def test_the_runs_of_a_script_and_of_a_recipe_do_not_mix(compare, cli, trained):
    compare("--precision fp32,bf16 --seeds 1", "updates=3")
    for runs in ("c", "c/fp32-seed1"):
        assert "Name one kind" in cli("report", trained, runs, status=2).err


def test_a_margin_that_dwarfs_the_loss_is_called_out(compare):
    assert "so no_worse means little" in compare("--precision fp32,bf16 --seeds 1 --loss-margin 5").out


@pytest.mark.parametrize(
    ("habit", "field", "words", "judged"),
    [
        ("self-seeded", "reason", "gave the same run", False),
        ("held-out=loose", "reason", "different examples", False),
        ("held-out=by-seed", "reason", "within the margin", True),
        ("loose-weights", "unpaired", "different weights", True),
        ("loose-batches", "unpaired", "different batches", True),
    ],
)
def test_the_pairing_is_checked(compare, habit, field, words, judged):
    assert words in " ".join(compare("--precision fp32,bf16", habit, status=0 if judged else 2).out.split())
    assert len(list(Path("c").glob("*.log"))) <= (7 if judged else 3)
    arm = modes_of("c")["bf16"]
    assert words in (arm | arm["held_out_loss"])[field] and (arm["held_out_loss"]["high"] is not None) == judged
    assert judged or arm["held_out_loss"]["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        ("crash=fp32", "my own fault"),
        ("no-run", "my last line"),
        ("no-validate", "never called run.validate"),
        ("no-wrap", "never called run.wrap"),
        ("no-validate validates-first", "only before training"),
        ("updates=0", "made no update"),
    ],
)
def test_a_useless_script_is_reported_after_one_run_and_can_be_mended(compare, habit, words):
    assert words in compare("--precision fp32,bf16 --seeds 1", habit, status=2).err
    assert [path.name for path in Path("c").glob("*.log")] == ["fp32-seed1.log"]
    compare("")
    assert losses_of("c")["bf16"]["difference"]


def test_an_arm_that_fails_leaves_the_others_their_verdict(compare):
    assert "my own fault" in compare("--precision fp32,fp16,bf16", "crash=fp16", status=1).err
    assert [loss["verdict"] for loss in losses_of("c").values()] == ["baseline", "inconclusive", "no_worse"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--precision fp32,slow.toml", "optimizer.lr means nothing to a script"),
        ("--set precision.on_overflow=retry", "means nothing to a script"),
        ("--nproc 2", "does not go with a script"),
        ("--lr 0.1", "--lr does not go with a script"),
        ("--set precision.init_scale=1e300", "at most 3.4e+38"),
        ("--set precision.policy=rigid", "precision.policy cannot be"),
        ("demo", "does not go with a script"),
        ("--sweep lr=1,2", "put {lr} into the command"),
        ("--sweep lr=1", "2 to 20 different values"),
        ("--settle 0", "minutes above 0"),
    ],
)
def test_mistakes_are_refused_before_any_run(compare, options, words):
    Path("slow.toml").write_text("optimizer.lr = 1e-5")
    assert words in compare(options, status=2).err and not Path("c").exists()


def test_a_stored_command_runs_only_if_it_is_typed_again_or_trusted(compare, cli):
    compare("--precision fp32,bf16 --seeds 1")
    cli("compare", "--out", "c")
    before = contents("c")
    for more in (["--seeds", "2"], ["--precision", "fp32,fp8"], ["--settle", "1"]):
        assert "python train.py" in cli("compare", "--out", "c", *more, status=2).err
    assert contents("c") == before
    assert "2 are done already" in compare("--seeds 2").err
    with scripts_in_this_process():
        cli("compare", "--out", "c", "--seeds", "3", "--trust-code")
    assert losses_of("c")["bf16"]["verdict"] == "no_worse"
    assert "another command" in compare("", "lr=1", status=2).err
    Path("train.py").write_text(SCRIPT.read_text() + "\n")
    assert "another version of the script" in compare("", status=2).err


def test_a_run_that_was_stopped_is_set_aside_and_made_again(compare):
    compare("--precision fp32,bf16 --seeds 1")
    edit_json("c/bf16-seed1/summary.json", status="stopped")
    Path("c/bf16-seed1/mine.pt").touch()
    compare("")
    assert summary("c/bf16-seed1")["status"] == "finished" and Path("c/bf16-seed1.unfinished-1/mine.pt").exists()


def test_settling_adds_seeds_to_the_open_arms_and_the_baseline_alone(compare):
    compare("--precision fp32,bf16,amp-bf16", "noisy=amp")
    assert [loss["verdict"] for loss in losses_of("c").values()] == ["baseline", "no_worse", "inconclusive"]
    assert "The time is up" in compare("--settle 0.0001", "noisy=amp").err and not Path("c/fp32-seed4").exists()
    compare("--settle 5", "noisy=amp")
    seeds = {label: arm["seeds"] for label, arm in modes_of("c").items()}
    assert seeds["bf16"] == [1, 2, 3] and seeds["fp32"] == seeds["amp-bf16"] and len(seeds["amp-bf16"]) > 3
    settled = result_of("c")
    assert losses_of("c")["amp-bf16"]["verdict"] == "no_worse"
    compare("", "noisy=amp")
    assert result_of("c") == settled


def test_chaos_is_named_before_the_last_run(compare):
    lines = compare("--precision fp32,bf16", "lr=1").err.splitlines()
    said = next(number for number, line in enumerate(lines) if "chaotic" in line)
    assert any("seed 3" in line for line in lines[said:]) and any(
        "chaotic" in text for text in result_of("c")["warnings"]
    )


def test_a_sweep_chooses_on_one_seed_and_judges_on_others(compare, cli):
    out = compare("--precision fp32,control,bf16 --sweep lr=1e-5,0.01,3", "lr={lr}").out
    sweep = result_of("c")["sweep"]
    assert sweep["losses"].keys() == {"fp32", "bf16"} and re.search(r"Best +0.01 +0.01", out)
    assert sweep["losses"]["bf16"][0] == pytest.approx(summary("c/bf16@1e-5-seed101")["validation_loss"])
    for label, arm in modes_of("c").items():
        assert arm["seeds"] == [1, 2, 3] and '"lr": 0.01,' in Path(f"c/{label}-seed2/events.jsonl").read_text()
    assert "Loss against lr" in Path("c/report.html").read_text()
    assert "without this --sweep" in compare("--sweep lr=1,2", "lr={lr}", status=2).err


def test_the_gpt_example_runs_in_processes_of_its_own_and_no_shell_reads_its_words(cli):
    Path("a b;$(c).txt").write_text("It was the best of times. " * 200)
    command = [sys.executable, EXAMPLES / "gpt.py", "--updates", "3", "--text", "a b;$(c).txt"]
    cli("compare", "--precision", "fp32,mxfp4", "--seeds", "1", "--jobs", "2", "--out", "c", "--", *command)
    assert losses_of("c")["mxfp4"]["difference"] and modes_of("c")["mxfp4"]["shared_cores"] == [1]
    assert "No shell reads them" in cli("compare", "--", "python train.py", status=2).err


def test_the_fine_tuning_example_runs(cli):
    try:
        locate_model("distilbert/distilgpt2", None, SILENT)
    except (InputError, RunError) as error:
        pytest.skip(f"needs distilgpt2 from the Hugging Face Hub. {error}")
    command = ["python", EXAMPLES / "fine_tune.py"]
    with scripts_in_this_process():
        cli(
            "compare",
            "--precision",
            "fp32,bf16",
            "--seeds",
            "1",
            "--out",
            "c",
            "--",
            *command,
            "--updates=1",
            "--held-out=4",
        )
    assert 0 < abs(losses_of("c")["bf16"]["difference"]) < 0.1 and summary("c/bf16-seed1")["updates"] == 1


ODD = """
import sys, torch, fpharness
from torch import nn
x = torch.randn(64, 4, 8, generator=torch.Generator().manual_seed(0))
with fpharness.Run() as run:
    model = nn.Conv1d(4, 4, 1)
    wrapper, optimizer = run.wrap(model), torch.optim.SGD(model.parameters(), 0.1)
    through = model if sys.argv[1] == "forward" else lambda x: model.weight[..., 0] @ x
    for _ in range(3):
        wrapper.step((through(x) - x).square().mean(), optimizer)
    run.validate(lambda x: (through(x) - x).square(), x.split(16))
"""


@pytest.mark.parametrize(
    ("call", "reason", "warning"), [("forward", "in bfloat16", "in BF16"), ("by-hand", "in float32", "compute()")]
)
def test_a_format_that_never_ran_gets_no_verdict(compare, call, reason, warning):
    Path("train.py").write_text(ODD)
    compare("--precision fp32,mxfp4", call, status=2)
    assert losses_of("c")["mxfp4"]["verdict"] == "inconclusive" and reason in losses_of("c")["mxfp4"]["reason"]
    assert any(warning in text for text in result_of("c")["warnings"])


def test_a_script_that_catches_the_interruption_does_not_count_as_done():
    text = SCRIPT.read_text().replace(
        "time.sleep(60)", "with __import__('contextlib').suppress(BaseException): time.sleep(60)"
    )
    Path("train.py").write_text(text)
    with started("compare", "--out", "c", "--", sys.executable, "train.py", "hang") as process:
        log = Path("c/fp32-seed1.log")
        while not (log.exists() and "waiting" in log.read_text()) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert summary("c/fp32-seed1.unfinished-1")["status"] == "finished" and not Path("c/fp32-seed1").exists()


def test_an_arm_chooses_the_moments_of_our_adam_and_refuses_another_optimizer(compare):
    Path("small.toml").write_text('optimizer.moments = "int4"')
    assert "none of its trained values had int4" in compare("--precision fp32,small.toml", "our-adam", status=2).err
    said = {label: next(Path("c").glob(f"{label}-seed1*.log")).read_text() for label in ("fp32", "small")}
    assert "moments: fp32" in said["fp32"] and "moments: int4" in said["small"]
    shutil.rmtree("c")
    assert "needs fpharness.Adam" in compare("--precision fp32,small.toml --seeds 1", status=1).err
