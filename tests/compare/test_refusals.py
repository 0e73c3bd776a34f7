"""What any comparison refuses before it trains: bad options, and a folder whose contents point outside it."""

import os
from pathlib import Path

import pytest
from comparisons import edit_json
from runs import contents


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision fp32,fp16,fp16.toml", "Two arms have the label fp16"),
        ("--precision fp32,crippled.toml", "runs of an arm crippled with other keys"),
        ("--precision bf16,control", "Keep the baseline"),
        ("--precision control,fp32", "cannot come first"),
        ("--precision fp32,nowhere.toml", "no file nowhere.toml"),
        ("--precision fp32,contrl", "can also be control"),
        ("--loss-margin -1", "above 0"),
        ("--loss-margin nan", "above 0"),
        ("--loss-margin inf", "above 0"),
        ("--loss-margin much", "not a valid float"),
        ("--margin nan", "above 0"),
        ("--seeds 1000000000", "from 1 to 100"),
        ("--jobs 65", "from 1 to 64"),
        ("--nproc 0", "from 1 to 64"),
    ],
)
def test_a_mistake_leaves_a_finished_comparison_as_it_is(cli, compared, flags, message):
    for name in ("fp16.toml", "crippled.toml"):
        Path(name).write_text("optimizer.lr = 0.1")
    before = contents("c")
    assert message in cli("compare", "--out", "c", *flags.split(), status=2).err
    assert contents("c") == before


@pytest.mark.parametrize(
    "fields",
    [{"name": "../../x"}, {"modes": ["fp32", "../x"], "arms": {"../x": ""}}, {"modes": ["/x"]}, {"seeds": 10**12}],
)
def test_a_plan_cannot_lead_out_of_its_folder(cli, compared, fields):
    edit_json("c/plan.json", **fields)
    before = contents(".")
    for command in ("compare --out c", "report c"):
        assert "plan.json is damaged" in cli(*command.split(), status=2).err
    assert contents(".") == before


@pytest.mark.parametrize("name", ["plan.json", "arms", "fp32-seed4.log", ".lock", "fp32-seed2", "fp32-seed1/test.hyp"])
def test_no_link_out_of_the_folder_is_followed(cli, compared, name):
    link = compared / name
    link.rename("mine") if link.exists() else Path("mine").touch()
    link.symlink_to(Path("mine").absolute())
    before = contents(".")
    for command in ("compare --out c --seeds 4", "report c"):
        assert "is a link that leads out" in cli(*command.split(), status=2).err
    assert contents(".") == before


def test_a_pipe_in_the_folder_does_not_hang(cli, compared):
    os.mkfifo("c/fp32-seed4.log")
    assert "a pipe" in cli("compare", "--out", "c", "--seeds", 4, status=2).err
