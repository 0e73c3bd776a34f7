"""Reading a script's runs for a verdict or a report."""

from fpharness.compare.report.provenance import Provenance, build_provenance, compare_command
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.records import RunRecord
from fpharness.compare.script.command import with_secrets_masked
from fpharness.compare.script.settings import setup_of
from fpharness.compare.source import RunReader
from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder


def record_of(run: RunFolder) -> RunRecord:
    info = run.info()
    if info.script is None:
        raise InputError(f"{run.path} is not the run of a script. Move it out of the script's comparison.")
    return RunRecord(run, setup_of(info.script, info.name))


def provenance_of(compared: ComparedRuns) -> Provenance:
    plan = compared.plan and with_secrets_masked(compared.plan)
    if not (plan and plan.script):  # the runs were made by hand, with commands that we do not know
        return build_provenance(compared, None, commands=[], settings="", hashes={})
    command = compare_command(plan, compared, before=plan.script.options(), after=["--", *plan.script.command])
    return build_provenance(compared, plan, [command], settings="", hashes=plan.script.sources)


READER = RunReader(record_of, provenance_of)
