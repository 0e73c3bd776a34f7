"""A script's command line: the arguments that an arm adds, the placeholders, and the secrets.

People share a comparison's folder, so ``plan.json`` has any tokens and passwords masked. An unmasked copy of the plan
is kept in the user's cache, so that the same user can continue the comparison from its folder alone.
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
from fpharness.keys import Keys, parse_toml, to_toml
from fpharness.run.masking import masked_words
from fpharness.storage import cache_folder

ARGS = "script.args"


def args_of(keys: Keys) -> list[str]:
    """Return the arguments that an arm's keys add to the command."""
    words = keys.get(ARGS, [])
    if not (isinstance(words, list) and all(type(word) in (str, int, float) for word in words)):
        raise InputError(f'{ARGS} takes a list of words, as in {ARGS} = ["--optimizer", "sgd"]. No shell reads them.')
    return list(map(str, words))


def fill_placeholders(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each ``{NAME}`` that is in ``values``. Other braces stay, since an argument may be JSON."""
    return [re.sub(r"\{([^{}]*)\}", lambda match: values.get(match[1], match[0]), word) for word in words]


def with_secrets_masked(plan: ComparisonPlan) -> ComparisonPlan:
    if plan.script is None:
        return plan
    arms = dict(plan.arms)
    for label, text in plan.arms.items():
        keys = parse_toml(text, f"The arm {label}")
        if (masked_args := masked_words(args_of(keys))) != args_of(keys):
            arms[label] = to_toml(keys | {ARGS: masked_args})
    script = plan.script.model_copy(update={"command": masked_words(plan.script.command)})
    return plan.model_copy(update={"script": script, "arms": arms})


def write_plan(plan: ComparisonPlan, folder: ComparisonFolder) -> None:
    public = with_secrets_masked(plan)
    if public.to_json() != plan.to_json():
        path = _private_path(folder)
        path.touch(mode=0o600)
        path.write_text(plan.to_json(), encoding="utf-8")
    public.write(folder.plan_path)


def read_plan(folder: ComparisonFolder) -> ComparisonPlan | None:
    """Return the folder's plan, with its secrets restored if this user's cache has a copy that matches."""
    if (public := folder.plan()) is None:
        return None
    with suppress(OSError, InputError):
        private = ComparisonPlan.read(_private_path(folder))
        if with_secrets_masked(private).to_json() == public.to_json():
            return private
    return public


def _private_path(folder: ComparisonFolder) -> Path:
    return cache_folder("commands") / f"{hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()}.json"
