"""A script's command in a comparison's plan: its further words, its placeholders and its secrets.

A comparison's folder is made to be shared, so ``plan.json`` has the secrets masked. The plan as it was typed is kept in
the user's cache, so that the comparison can be continued from its folder on the same machine.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.errors import InputError
from fpharness.run.masking import masked_words
from fpharness.storage import cache_folder
from fpharness.translation.recipe.files import Keys, parse_toml, to_toml

ARGS = "script.args"


def args_of(keys: Keys) -> list[str]:
    words = keys.get(ARGS, [])
    if not (isinstance(words, list) and all(type(word) in (str, int, float) for word in words)):
        raise InputError(f'{ARGS} takes a list of words, as in {ARGS} = ["--optimizer", "sgd"]. No shell reads them.')
    return list(map(str, words))


def filled_in(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each ``{NAME}`` that has a value. Other braces stay, as in a word of JSON."""
    return [re.sub(r"\{([^{}]*)\}", lambda match: values.get(match[1], match[0]), word) for word in words]


def for_sharing(plan: ComparisonPlan) -> ComparisonPlan:
    if plan.script is None:
        return plan
    arms = dict(plan.arms)
    for label, text in plan.arms.items():
        if (words := args_of(keys := parse_toml(text, f"The arm {label}"))) != masked_words(words):
            arms[label] = to_toml(keys | {ARGS: masked_words(words)})
    script = plan.script.model_copy(update={"command": masked_words(plan.script.command)})
    return plan.model_copy(update={"script": script, "arms": arms})


def _private_path(folder: ComparisonFolder) -> Path:
    return cache_folder("commands") / f"{hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()}.json"


def write_plan(plan: ComparisonPlan, folder: ComparisonFolder) -> None:
    if (shared := for_sharing(plan)).to_json() != plan.to_json():
        (path := _private_path(folder)).touch(mode=0o600)
        path.write_text(plan.to_json(), encoding="utf-8")
    shared.write(folder.plan_path)


def with_secrets(plan: ComparisonPlan, folder: ComparisonFolder) -> ComparisonPlan:
    """Return the plan as it was typed, if this user has that, and otherwise as it is."""
    with suppress(OSError, InputError):
        if for_sharing(private := ComparisonPlan.read(_private_path(folder))).to_json() == plan.to_json():
            return private
    return plan
