import json
from pathlib import Path

import pytest
from runs import sets, summary

from fpharness.translation.recipe.files import load_recipe, shipped_names, shipped_summaries


def test_the_demo_learns_its_grammar_in_fp16_through_real_skips(cli):
    outcome = cli("reproduce", "demo", "--precision", "fp16", "--out", "run")
    assert summary("run")["test"]["bleu"] >= 80 and summary("run")["skipped"] > 0
    assert "PASS" in outcome.out and "synthetic" in outcome.out


def test_a_score_outside_the_range_exits_4_and_lists_the_overrides(cli):
    outcome = cli("reproduce", "demo", "--out", "run", *sets("train.max_updates=1", "search.max_length=4"), status=4)
    result = json.loads(Path("run/reproduction.json").read_text())
    assert (result["passed"], result["low"]) == (False, 95)
    assert result["overrides"] == {"train.max_updates": 1, "search.max_length": 4}
    assert "FAIL" in outcome.out and "train.max_updates = 1" in outcome.out


def test_the_range_cannot_be_overridden_or_missing(cli):
    assert "cannot be set" in cli("reproduce", "demo", *sets("expect.low=0"), status=2).err
    assert "no range" in cli("reproduce", "small", status=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", shipped_names())
def test_each_listed_score_comes_from_a_finished_run_inside_the_expected_range(cli, name):
    expect, summaries = load_recipe(name, {}).expect, shipped_summaries(name)
    listing = cli("recipes").out.split(f"{name}: ")[1].split("\n\n")[0]
    assert expect.size in listing and expect.cost in listing
    if not summaries:
        assert ("the corpus is yours" if name.startswith("small") else "not run to the end") in listing
    for kept in summaries:
        assert (kept.status, kept.recipe) == ("finished", name)
        assert expect.low <= round(kept.test.of(expect.metric), 2) <= expect.high
    if len(summaries) == 1:
        assert f"{kept.test.of(expect.metric):.2f}" in listing and "one seed" in listing


def test_a_recipe_that_ran_with_several_seeds_is_listed_by_their_mean(cli):
    listing = cli("recipes").out.split("multi30k-best: ")[1].split("\n\n")[0]
    assert "41.27 BLEU (lowercased, Moses-tokenized), in bf16; the mean of 3 seeds" in listing
