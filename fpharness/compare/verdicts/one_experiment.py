"""Checks that an arm's runs and the baseline's are one experiment, and differ only in what the comparison declares.

A recipe's runs are mostly checked by their settings. A script can change anything, so its runs are also checked by the
files, learning rates, initial weights and batches that they recorded. Throughout, ``a`` is a run of the baseline, and
``b`` the arm's run with the same seed. *Loose* runs were started by hand, and then given to ``report``.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from fpharness.compare.results.pairing import DECLARED_BY_SCRIPTS, changes_from, is_numerics_key, why_unpaired
from fpharness.compare.results.records import RunRecord, paired
from fpharness.errors import abridge
from fpharness.run.files.evidence import InputFile

Problems = Iterator[tuple[str, str]]  # each is a cause, as a clause that can follow "because", and its remedy

_CODE_SUFFIXES = (".py", ".sh")
_FIRST_UPDATES = 20
_RATES_CHECKED = 1000
_NON_TRAINING_KEYS = ("data.", "search.", "score.", "validation.", "train.checkpoint", "train.keep", "train.log")
USE_OWN_FOLDER = (
    "Keep the files that each run writes in a folder of its own: under compare, put {out} into the command, as in "
    "--output-dir {out}."
)
UNPAIRED_REMEDY = (
    "Give every run the same data, build the model inside the Run, and seed your own generators with run.seed. "
    f"{USE_OWN_FOLDER}"
)
_START_AGAIN = "Train all runs again, into a new folder."
_USE_SAME_SETTINGS = "Give every run the same settings. To test a setting, give compare an arm with script.args."


def one_experiment(baseline: Sequence[RunRecord], arm: Sequence[RunRecord], all_runs: Sequence[RunRecord]) -> Problems:
    yield from _same_settings(baseline, arm)
    yield from _same_files([*baseline, *arm], all_runs)
    unseeded = _unseeded_parts(baseline, all_runs)
    for a, b in paired(baseline, arm):
        if a.examples != b.examples:
            yield (
                f"{b.name} was scored on different examples than {a.name}",
                "Give run.validate the same batches in every run: choose them by a fixed seed, or by run.seed.",
            )
        declared = not changes_from(a.setup, b.setup).keys().isdisjoint(DECLARED_BY_SCRIPTS)
        if (a.script or b.script) and not declared:  # a declared argument may choose any model or schedule
            yield from _same_schedule(a, b)
            yield from _same_start(a, b, unseeded)
            yield from _same_inputs(a, b, all_runs)
    for a, b in combinations(baseline, 2):
        if _are_one_run(a, b):
            yield (
                f"seeds {a.setup.seed} and {b.setup.seed} gave the same run, which would make an interval too narrow",
                "If the script seeds itself, give it run.seed, or {seed} under compare. If it draws nothing at "
                "random, shuffle its batches.",
            )


def _same_settings(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> Problems:
    for records in (baseline, arm):  # a run may have been resumed by hand, with other settings
        for record in records:
            if history := record.precision_history:
                yield f"{record.name} was resumed in another precision ({history})", "Train it again in one precision."
            if keys := [key for key in changes_from(records[0].setup, record.setup) if not key.startswith("data.")]:
                yield f"{records[0].name} and {record.name} differ in {abridge(keys)}", _START_AGAIN
    for a, b in paired(baseline, arm)[:1]:  # loose runs that differ in precision must differ in nothing else
        changes = changes_from(a.setup, b.setup)
        keys = [key for key in changes if not (is_numerics_key(key) or key.startswith(_NON_TRAINING_KEYS))]
        if a.corpus.get("train") != b.corpus.get("train"):
            keys.append("its training data")
        confounded = a.setup.plan != b.setup.plan or "script" in keys
        declared = b.in_comparison and a.parent.path == b.parent.path
        if keys and confounded and not declared:
            yield (
                f"{b.name} differs from {a.name} in {abridge(keys)}, and not only in its precision",
                "Name runs that are otherwise alike, or declare the difference as an arm of `fpharness compare`.",
            )


def _is_scripts_output(name: str, versions: Sequence[InputFile], all_runs: Sequence[RunRecord]) -> bool:
    """Return True if the script writes this file itself, as it would a log, a checkpoint or a cache."""
    if name.endswith(_CODE_SUFFIXES):
        return False
    spans = [(record.script.began, record.script.ended) for record in all_runs if record.script]
    written_during_a_run = [any(began <= version.modified <= ended for began, ended in spans) for version in versions]
    rewritten_by_reader = [version.changed for version in versions]
    if any(version.before_training for version in versions):  # it may be a config file, so require stronger evidence
        return all(rewritten_by_reader) or all(written_during_a_run)
    return any(rewritten_by_reader) or any(written_during_a_run)


def _same_files(records: Sequence[RunRecord], all_runs: Sequence[RunRecord]) -> Problems:
    readers: dict[str, dict[RunRecord, InputFile]] = {}
    for record in records:
        for name, version in record.evidence.files.items() if record.evidence else ():
            readers.setdefault(name, {})[record] = version
    for name, versions in readers.items():
        (first, theirs), *others = versions.items()
        other = next((record for record, ours in others if not ours.sha256 or ours.sha256 != theirs.sha256), None)
        if other and not _is_scripts_output(name, list(versions.values()), all_runs):
            yield (
                f"{first.name} and {other.name} read different versions of {name}",
                f"Restore that file, or train all runs again, into a new folder. {USE_OWN_FOLDER}",
            )


def _same_inputs(a: RunRecord, b: RunRecord, all_runs: Sequence[RunRecord]) -> Problems:
    """Check the environment variables and, for loose runs, the arguments and the files that the command names."""
    if not (a.script and b.script and a.evidence and b.evidence):
        return
    theirs, ours = (
        script.environment | ({} if b.in_comparison else script.arguments) for script in (a.script, b.script)
    )
    for name in theirs | ours:
        if theirs.get(name) != ours.get(name):
            values = [given.get(name, "not given") for given in (ours, theirs)]
            yield f"{name} is {values[0]} in {b.name}, and {values[1]} in {a.name}", _USE_SAME_SETTINGS
    first, second = (
        {
            name: file.sha256
            for name, file in own.files.items()
            if file.in_command and name not in other.files and not _is_scripts_output(name, [file], all_runs)
        }
        for own, other in ((a.evidence, b.evidence), (b.evidence, a.evidence))
    )
    if not b.in_comparison and set(first.values()) != set(second.values()):
        names = [abridge([*files]) or "no such file" for files in (first, second)]
        yield f"{a.name} read {names[0]}, and {b.name} read {names[1]}", _USE_SAME_SETTINGS


def _same_schedule(a: RunRecord, b: RunRecord) -> Problems:
    """Check the length of training, the optimizers' settings and the learning rates."""
    # Skips may cost a run some updates, so it is enough that either the attempts or the updates agree.
    if a.scored_at and b.scored_at and all(x != y for x, y in zip(a.scored_at, b.scored_at, strict=True)):
        yield (
            f"{b.name} was scored after {b.scored_at.update:,} updates, and {a.name} after {a.scored_at.update:,}",
            "Train every run from its start, for a fixed number of updates: not for a time, and without early "
            f"stopping. {USE_OWN_FOLDER}",
        )
    for theirs, ours in zip(a.optimizers, b.optimizers, strict=False):
        for key in theirs | ours:
            if theirs.get(key) != ours.get(key):
                yield f"the {key} is {ours.get(key)} in {b.name}, and {theirs.get(key)} in {a.name}", _USE_SAME_SETTINGS
    skips = a.metrics.skipped + b.metrics.skipped  # each skip may shift the learning-rate schedule by one update
    updates = min(len(a.learning_rates), len(b.learning_rates))
    for index in range(skips, updates - skips, 1 + updates // _RATES_CHECKED):
        nearby, rate = a.learning_rates[index - skips : index + skips + 1], b.learning_rates[index]
        if rate < 0.999 * nearby.min() or rate > 1.001 * nearby.max():
            yield (
                f"the learning rate of update {index + 1:,} is {rate:.4g} in {b.name}, and {nearby[skips]:.4g} in "
                f"{a.name}",
                "Give every run the same schedule, which depends on the update's number and not on the loss.",
            )


def _built_a_cache(builder: RunRecord, reader: RunRecord) -> bool:
    """Return True if ``reader`` read a file that was written while ``builder`` was preparing to train.

    Building such a cache may use random numbers that reading it does not, which unpairs the two runs.
    """
    files, script = reader.evidence.files.values() if reader.evidence else (), builder.script
    return script is not None and any(script.began <= file.modified <= script.training_began for file in files)


def cache_builders(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> list[RunRecord]:
    """Return the runs that are unpaired and that built a cache. If they run again, they will only read it."""
    pairs = [pair for pair in paired(baseline, arm) if _differences(*pair)]
    return [builder for a, b in pairs for builder, reader in ((a, b), (b, a)) if _built_a_cache(builder, reader)]


def _unseeded_parts(baseline: Sequence[RunRecord], all_runs: Sequence[RunRecord]) -> set[str]:
    """Return which of "weights" and "batches" the script draws without using the run's seed.

    Such a part differs between any two runs, even a run and its exact repeat. That adds noise, but favors no arm.
    """
    for record in baseline:
        if repeat := record.repeat():
            runs = [repeat, *(other for other in all_runs if other.setup.seed == record.setup.seed)]
            return set.intersection(*(set(_differences(a, b)) for a, b in combinations(runs, 2)))
    return set()


def _same_start(a: RunRecord, b: RunRecord, unseeded: set[str]) -> Problems:
    if a.script and b.script and a.script.architecture != b.script.architecture:
        yield f"{b.name} trains another model than {a.name} does", _USE_SAME_SETTINGS
    if _built_a_cache(a, b) or _built_a_cache(b, a):
        return
    for kind, how in _differences(a, b, allow_redrawn=True).items():
        if kind not in unseeded:
            yield f"{a.name} and {b.name} {how}", UNPAIRED_REMEDY


def _differences(a: RunRecord, b: RunRecord, allow_redrawn: bool = False) -> dict[str, str]:
    """Return a phrase for each of "weights" and "batches" in which two runs of a script differ.

    One precision may draw more of torch's random numbers than another, which changes the later batches.
    ``allow_redrawn`` ignores a difference with that cause.
    """
    if not (a.summary and b.summary and (theirs := a.summary.fingerprints) and (ours := b.summary.fingerprints)):
        return {}
    found = {}
    first, second = (np.array(record.script.weights.initial if record.script else ()) for record in (a, b))
    comparable = first.shape == second.shape and a.optimizers == b.optimizers
    rescaled = comparable and abs(np.linalg.norm(first) - np.linalg.norm(second)) > np.linalg.norm(first) / 100
    if theirs.initial_weights != ours.initial_weights or rescaled:  # the hash covers only the weights' signs
        found["weights"] = "start from different weights"
    if not (a.script and b.script):
        differ = theirs.first_batch and ours.first_batch and theirs.first_batch != ours.first_batch
        return found | ({"batches": "train on different batches"} if differ else {})
    for index, attempt in enumerate(sorted(a.script.batches.keys() & b.script.batches.keys())):
        one, other = a.script.batches[attempt], b.script.batches[attempt]
        redrawn = index > 0 and one.generator != other.generator and one.size == other.size
        if set(one.hashes).isdisjoint(other.hashes) and not (redrawn and allow_redrawn):
            found.setdefault("batches", "train on different batches" + (f" by attempt {attempt:,}" if index else ""))
    return found


def unpaired_because(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> str | None:
    """Return why an arm's runs do not share the baseline's weights, batches and dropout masks, or None if they do."""
    for a, b in paired(baseline, arm) if arm is not baseline else ():
        finished = a.finished and b.finished
        if cause := why_unpaired(a.setup, b.setup, a.corpus.get("train") == b.corpus.get("train")):
            return cause
        if a.processes != b.processes:
            return "they ran on different numbers of processes"
        if finished and a.metrics.tokens_lost != b.metrics.tokens_lost:
            return "batches were skipped and not retried, so the later updates saw different ones"
        if finished and (differences := _differences(a, b)):
            return f"with seed {b.setup.seed} they {' and '.join(differences.values())}"
    return None


def _are_one_run(a: RunRecord, b: RunRecord) -> bool:
    """Return True if two seeds gave the same run. A GPU is not deterministic, so near-equal first losses count too."""
    if not (a.summary and b.summary and a.summary.fingerprints and a.summary.fingerprints == b.summary.fingerprints):
        return False
    first, second = a.history.loss[:_FIRST_UPDATES], b.history.loss[:_FIRST_UPDATES]
    began_alike = len(first) == len(second) == _FIRST_UPDATES and np.allclose(first, second, rtol=1e-4, atol=0)
    drew_alike = bool(a.script and b.script and len(a.script.batches) > 1 and a.script.batches == b.script.batches)
    return began_alike or drew_alike or a.summary.weights_sha256 == b.summary.weights_sha256
