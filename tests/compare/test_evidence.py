"""A script gets a verdict if its runs support one, and otherwise the comparison stops early and says why."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from comparisons import losses_of, modes_of, result_of, scripts_in_this_process
from habits import STUCK, runs_started, withheld, write_script
from runs import started, summary


@pytest.fixture
def compare(cli):
    Path("stuck.toml").write_text(STUCK)

    def call(arms, *options, words=(), status=0, own_processes=False):
        line = ("compare", "--out", "c", "--precision", arms, *options, "--", sys.executable, "train.py", *words)
        if own_processes:
            return cli(*line, status=status)
        with scripts_in_this_process():
            return cli(*line, status=status)

    return call


def habit(name, cause=None, **lines):
    return pytest.param(lines, *[cause] * bool(cause), id=name)


SAVE, LOAD = "torch.save(model.state_dict(), 'w.pt')", "model.load_state_dict(torch.load('w.pt'))"
IF_SAVED, GROUP = f"if os.path.exists('w.pt'): {LOAD}", "optimizer.param_groups[0]"
UNSOUND = [
    habit("a warm start from the last run", "had trained", before=IF_SAVED, after=SAVE),
    habit("a resume", "had trained", before=f"{IF_SAVED}; start = 20", during=f"if update == 19: {SAVE}"),
    habit(
        "scoring another run's checkpoint",
        "did not produce",
        during=f"if (arm, update) == ('fp32', 30): {SAVE}",
        after=f"if arm != 'fp32': {LOAD}",
    ),
    habit("a rollback to one", "did not produce", during=f"if update == 30: {SAVE} if arm == 'fp32' else {LOAD}"),
    habit(
        "scoring a copy with another run's weights",
        "same weights as fp32-seed1",
        after=f"scored = copy.deepcopy(model); arm == 'fp32' and {SAVE}; {LOAD.replace('model', 'scored')}",
    ),
    habit(
        "a rollback to a checkpoint that is like its own",
        "read w.pt, which fp32-seed1 had saved",
        early="lr = 1e-9",
        during=f"if update == 30: {SAVE} if arm == 'fp32' else ({LOAD}, model[3].weight.data.mul_(1 + 1e-6))",
    ),
    habit(
        "a pruned layer",
        "did not produce",
        after="model[3].weight.data = model[3].weight.data[:4]; y = y % 4; model[3].bias = None",
    ),
    habit("another learning rate", "the lr is 0.02", early="lr = 0.01 if arm == 'fp32' else 0.02"),
    habit("another schedule", "update 33", during=f"{GROUP}['lr'] *= 0.9 if arm == 'fp32' and update > 30 else 1"),
    habit("another weight decay", "the weight_decay is", before=f"{GROUP}['weight_decay'] = len(arm) / 1e4"),
    habit("another length", "after 50 updates", early="updates = 10 * len(arm)"),
    habit("another dropout", "another model", early="dropout = 0.5 * (arm == 'fp32')"),
    habit("other data", "different batches", before="x = x * len(arm)"),
    habit("other data later on", "by attempt 32", during="if update == 30 and arm == 'fp32': x[:800] *= 2"),
    habit("larger initial weights", "different weights", before="model[0].weight.data *= len(arm)"),
    habit("an accuracy", "is no loss", after="losses = lambda rows: model(x[rows]).argmax(1) == y[rows]"),
    habit("a log-likelihood", "is no loss", after="losses = lambda rows: -loss_of(model, rows)"),
    habit("a score without the model", "does not rise", after="losses = lambda rows: x[rows, 0]"),
    habit("a seed of its own", "gave the same run", early="torch.manual_seed(0)"),
    habit(
        "an autocast of its own",
        "the baseline's weight FLOPs",
        top="forward = torch.autocast('cpu')(nn.Sequential.forward); nn = type('nn', (), vars(nn).copy())",
        early="nn.Sequential = type('Cast', (torch.nn.Sequential,), {'forward': forward})",
    ),
]


@pytest.mark.parametrize(("lines", "cause"), UNSOUND)
def test_an_unsound_script_gets_no_verdict_and_stops_early(compare, cli, lines, cause):
    write_script(**lines)
    assert cause in compare("fp32,stuck.toml", status=2).err
    assert cause in withheld("stuck") and cause in result_of("c")["answer"] and runs_started() <= 3
    cli("report", "c", "--output", "t.md")
    assert "has no verdict" in Path("t.md").read_text() and "interval holds" not in Path("t.md").read_text()


SOUND = [
    habit(
        "a cache, a log, checkpoints and an average",
        top="log = json.loads(Path('log.json').read_text()) if os.path.exists('log.json') else []",
        early="os.path.exists('x.pt') or torch.save(x + torch.randn(32) / 9, 'x.pt'); x = torch.load('x.pt')",
        before="scored = torch.optim.swa_utils.AveragedModel(model)",
        during=f"scored.update_parameters(model); {SAVE}; print(update, file=open('log.txt', 'a'))",
        after="Path('log.json').write_text(json.dumps([*log, arm]))",
    ),
    habit("one start for all", before=LOAD),
    habit(
        "its own best checkpoint, in half precision",
        during="if update == 25: torch.save({k: v.half() for k, v in model.state_dict().items()}, 'w.pt')",
        after=LOAD,
    ),
    habit(
        "a record that only some runs beat",
        after="os.path.exists('best.pt') and torch.load('best.pt') >= run.seed or torch.save(run.seed, 'best.pt')",
    ),
    habit("normalised weights", during="with torch.no_grad(): model[3].weight.div_(model[3].weight.norm() / 4)"),
    habit("pruned weights", during="with torch.no_grad(): model[0].weight[:, :16] *= update < 30"),
    habit("noise that each precision draws at its own pace", during="torch.rand(len(arm))"),
    habit("a model without the seed", early="torch.seed()", before="torch.manual_seed(run.seed)"),
]


@pytest.mark.parametrize("lines", SOUND)
def test_a_sound_script_gets_its_verdicts(compare, lines):
    start = torch.nn.ModuleDict({"0": torch.nn.Linear(32, 32), "3": torch.nn.Linear(32, 8)})
    torch.save(start.state_dict(), "w.pt")
    write_script(**lines)
    compare("fp32,bf16,stuck.toml", "--loss-margin", "0.4")
    assert [loss["verdict"] for loss in losses_of("c").values()] == ["baseline", "no_worse", "worse"]
    assert "bf16, in 100% of the matmul FLOPs, is no worse" in result_of("c")["answer"]


def test_skips_may_shift_a_schedule_and_shorten_a_run(compare):
    Path("high.toml").write_text('precision = {mode = "fp16", init_scale = 4e6}')
    write_script(during="optimizer.param_groups[0]['lr'] = 0.01 * (1 - update / 50)")
    compare("fp32,high.toml", "--loss-margin", "1")
    assert summary("c/high-seed1")["skipped"] > 2 and losses_of("c")["high"]["verdict"] == "no_worse"


def test_a_config_read_before_the_import_is_noticed_and_can_be_restored(compare):
    write_script(top="y = y.roll(noise)")
    Path("train.py").write_text("noise = int(open('noise.txt').read())" + Path("train.py").read_text())
    for noise, arms, status in (("1", "fp32,bf16", 0), ("0", "fp32,fp8", 2), ("1", "fp32,fp8", 0)):
        Path("noise.txt").write_text(noise)
        said = compare(arms, "--seeds", "1", status=status, own_processes=True).err
        assert ("different versions of noise.txt" in said) == bool(status)
    assert losses_of("c")["fp8"]["difference"] is not None


def test_a_number_in_the_environment_must_stay_as_it_was(compare, monkeypatch):
    write_script(before="noise = float(os.environ['NOISE'])")
    monkeypatch.setenv("NOISE", "0.5")
    compare("fp32,bf16", "--seeds", "1")
    monkeypatch.setenv("NOISE", "0")
    compare("fp32,bf16,amp", "--seeds", "1")
    assert "NOISE is 0 in amp-seed1, and 0.5 in fp32-seed1" in withheld("amp")


def test_a_file_that_only_a_worker_reads_is_noticed(compare):
    reading = "list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: Path('labels').read_text()))"
    write_script(before=reading)
    for labels, arms in (("noisy", "fp32,bf16"), ("clean", "fp32,bf16,amp")):
        Path("labels").write_text(labels)
        compare(arms, "--seeds", "1")
    assert "different versions of labels" in withheld("amp")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--dropout", "0.1"], "--dropout is 0.1 in bf16, and 0.7 in fp32"),
        (["--dropout", "0.7", "b.json"], "fp32 read a.json, and bf16 read b.json"),
    ],
)
def test_loose_runs_must_have_been_given_the_same_settings(cli, monkeypatch, words, cause):
    write_script(early="[Path(word).read_text() for word in sys.argv if word.endswith('json')]")
    for config in ("a.json", "b.json"):
        Path(config).write_text(config)
        os.utime(config, (0, 0))
    for mode, given in (("fp32", ["--dropout", "0.7", "a.json"]), ("bf16", words)):
        monkeypatch.setattr(sys, "argv", ["train.py", "--name", f"{mode}-1", *given])
        exec(Path("train.py").read_text().replace("Run()", f"Run({mode!r}, precision={mode!r})"), {})
    cli("report", "fp32", "bf16", "--output", "t.md")
    assert cause in Path("t.md").read_text().replace("\\", "")


def test_a_copy_that_is_scored_in_fp32_is_said_to_be(compare):
    write_script(after="scored = fpharness.wrap(copy.deepcopy(model), 'fp32').unwrap()")
    assert "is not in the run's precision" in " ".join(compare("fp32,bf16", "--seeds", "1").out.split())


def test_a_mended_script_starts_again_in_the_same_folder(compare):
    write_script(early="torch.manual_seed(0)")
    compare("fp32,bf16", status=2)
    write_script()
    compare("fp32,bf16")
    assert losses_of("c")["bf16"]["verdict"] == "no_worse" and Path("c/fp32-seed1.unfinished-1/run.json").exists()


def test_an_arm_without_coverage_gets_no_more_runs_and_the_others_go_on(compare):
    Path("little.toml").write_text('precision = {mode = "amp-bf16", layers = {"3" = "fp8"}}')
    Path("empty.toml").write_text("")
    write_script(top="x = x.repeat(1, 16)")
    Path("train.py").write_text(Path("train.py").read_text().replace("Linear(32, width)", "Linear(512, width)"))
    compare("fp32,little.toml,empty.toml,fp8", "--loss-margin", "0.5")
    last_layer = 3 * 32 * 8 / (3 * 32 * 8 + 2 * 512 * 32)
    assert modes_of("c")["fp8"]["coverage"] == 1 and losses_of("c")["fp8"]["verdict"] == "no_worse"
    assert modes_of("c")["little"]["coverage"] == pytest.approx(last_layer)
    assert "only 2% of its matmul FLOPs" in withheld("little") and "to the last bit" in withheld("empty")
    assert [len(arm["seeds"]) for arm in modes_of("c").values()] == [3, 1, 1, 3]


def test_a_shared_layer_raises_an_arm_and_leaves_the_baseline_alone(compare):
    write_script()
    compare("fp32,control,fp8", "--seeds", "1", "--layer", "0=amp-bf16")
    types = {label: set(summary(f"c/{label}-seed1")["compute_types"].values()) for label in modes_of("c")}
    assert types == {"fp32": {"float32"}, "control": {"float32"}, "fp8": {"bfloat16", "fp8"}}
    assert modes_of("c")["fp8"]["coverage"] == pytest.approx(3 * 8 / (3 * 8 + 2 * 32))


def test_a_seed_that_fails_counts_against_its_arm_in_a_later_report_too(compare, cli):
    write_script(during="assert run.folder.name != 'bf16-seed4' or os.path.exists('mended')")
    compare("fp32,bf16", "--seeds", "4", status=1)
    assert "seed 4 did not finish" in withheld("bf16")
    for runs in (["c"], sorted(Path("c").glob("*-seed?"), reverse=True)):
        cli("report", *runs, "--output", "t.md")
        assert "seed 4 did not finish" in Path("t.md").read_text()
    Path("mended").touch()
    compare("fp32,bf16")
    assert losses_of("c")["bf16"]["verdict"] == "no_worse"
    assert any("bf16-seed4 failed before" in warning for warning in result_of("c")["warnings"])


def test_a_trial_that_the_machine_fails_is_run_again_and_never_counts_as_lost(compare):
    write_script(
        top="lr = float(sys.argv[1])", during="if arm == 'bf16@0.01' and not os.path.exists('room'): raise MemoryError"
    )
    line = ("fp32,bf16", "--seeds", "1", "--sweep", "lr=0.0001,0.01")
    assert "runs again" in compare(*line, words=["{lr}"], status=1).err
    Path("room").touch()
    compare(*line, words=["{lr}"])
    assert abs(losses_of("c")["bf16"]["difference"]) < 0.01


def test_a_hidden_overflow_rules_out_no_worse_even_with_logging_off(compare):
    write_script(
        top="import logging; logging.disable()",
        before="model[1].forward = lambda h: h.relu() + 0 * (h.detach() * 6e4 * 9).clamp(-1, 1)",
        end="logging.disable(0)",
    )
    compare("fp32,fp16")
    assert "overflowed FP16" in withheld("fp16") and "overflows FP16" in Path("c/report.html").read_text()


def test_arms_choose_the_scripts_own_optimizer_and_each_run_has_a_folder(compare, cli):
    Path("sgd.toml").write_text('script.args = ["--sgd", 0.001]')
    Path("unread.toml").write_text('script.args = ["--unread"]')
    write_script(
        top="out, seed = Path(sys.argv[1][6:]), int(sys.argv[2]); assert not os.listdir(out)",
        before="if '--sgd' in sys.argv: optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[-1]))",
        after="assert seed == run.seed; (out / 'latest').symlink_to(Path.cwd())",
    )
    words = ["--out={out}", "{seed}", '{"a": 1}']
    said = compare("fp32,sgd.toml,unread.toml", words=words).out
    assert losses_of("c")["sgd"]["verdict"] == "worse" and "to the last bit" in withheld("unread")
    assert "rounding alone" not in said and modes_of("c")["sgd"]["changes"] == {"script.args": ["--sgd", "0.001"]}
    assert "--sgd 0.001" in compare("fp32,sgd", "--seeds", "4", words=words, status=2).err
    assert not Path("c/sgd-seed4").exists()
    compare("fp32,sgd", "--seeds", "4", "--trust-code", words=words)
    Path("text.toml").write_text('script.args = "--sgd 1"')
    assert "a list of words" in compare("fp32,text.toml", words=words, status=2).err


def test_no_file_of_the_folder_holds_a_secret_and_it_can_still_be_continued(compare, cli):
    Path("other.toml").write_text('precision.mode = "bf16"\nscript.args = ["--api-key", "second-secret"]')
    write_script(top="print(sys.argv); assert sys.argv[2] == 'first-secret' and '***' not in sys.argv")
    compare("fp32,other.toml", "--seeds", "1", words=["--token", "first-secret"])
    with scripts_in_this_process():
        cli("compare", "--out", "c", "--seeds", "2", "--trust-code")
    assert [path for path in Path("c").rglob("*.*") if path.is_file() and b"-secret" in path.read_bytes()] == []
    shutil.copytree("c", "shared")
    assert "masked" in cli("compare", "--out", "shared", "--seeds", "3", "--trust-code", status=2).err


def test_runs_without_evidence_keep_their_verdict_and_say_so(compare, cli):
    write_script()
    compare("fp32,bf16")
    for path in Path("c").glob("*/evidence.json"):
        path.unlink()
    cli("compare", "--out", "c")
    assert losses_of("c")["bf16"]["verdict"] == "no_worse" and "FLOPs" not in result_of("c")["answer"]
    assert modes_of("c")["bf16"]["coverage"] is None and "not checked" in result_of("c")["warnings"][0]


def test_one_mean_for_each_batch_is_called_a_batch_and_an_emulated_arm_has_no_cost(compare):
    write_script(after="losses = lambda rows: loss_of(model, rows).mean()")
    compare("fp32,mxfp8", "--seeds", "1")
    assert "on 4 validation batches" in result_of("c")["scope"] and modes_of("c")["mxfp8"]["cost"] is None
    assert not modes_of("c")["fp32"]["emulated"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_command_ends_when_its_comparison_is_killed():
    stubborn = "trap '' TERM; sleep 60 & echo $! > pid.tmp; mv pid.tmp pid; wait"
    with started("compare", "--out", "c", "--", "sh", "-c", stubborn) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    status, deadline = Path(f"/proc/{Path('pid').read_text().strip()}/stat"), time.monotonic() + 20
    while status.exists() and " Z " not in status.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)
