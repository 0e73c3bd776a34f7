import re
import shlex

import pytest

from fpharness.cli import main

COMMANDS = sorted(main.cli.commands)


@pytest.fixture
def help_of(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *command: cli(*command, "--help").out


def test_the_first_page_shows_both_ways_in_and_a_whole_summary_of_each_command(help_of):
    page = help_of()
    assert "fpharness train --precision fp16" in page and "fpharness compare -- python train.py" in page
    assert sorted(re.findall(r"^  (\w+)  +[A-Z].*\w\.$", page, re.MULTILINE)) == COMMANDS
    assert max(map(len, page.splitlines())) <= 80


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_listed_once_and_a_long_list_is_grouped(help_of, name):
    page = help_of(name)
    flags = [flag for param in main.cli.commands[name].params for flag in param.opts if flag.startswith("--")]
    assert sorted(re.findall(r"^  (--[\w-]+)", page.partition(":\n")[2], re.MULTILINE)) == sorted(flags)
    assert len(flags) < 8 or "\nOptions:" not in page


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_parse_and_fit_on_a_line(help_of, name):
    examples = help_of(name).partition("\nExamples:\n")[2].splitlines()
    assert examples and max(map(len, examples)) <= 80
    for example in examples:
        program, command, *arguments = shlex.split(example.rpartition("|")[2].partition(">")[0])
        assert (program, command) == ("fpharness", name)
        main.cli.commands[name].make_context(name, arguments)
