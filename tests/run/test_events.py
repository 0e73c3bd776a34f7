import json
import math
import os
import re
from pathlib import Path

import pytest

from fpharness.errors import InputError
from fpharness.run.files.events import Alert, EventLog, Skip, Validation, last_update, read_events
from fpharness.run.files.summary import summarize_log

STORED = Path(__file__).parents[1] / "fixtures" / "format-1" / "run" / "events.jsonl"
LOG = Path("events.jsonl")
ALERT = '{"event": "alert", "attempt": 1, "update": 1, "elapsed": 0.5, "message": "hello"}\n'


def write(*events):
    log = EventLog(LOG, 0)
    for event in events:
        log.write(event)
    log.close()


def test_a_stored_log_comes_back_typed_and_is_written_as_it_was():
    events = list(read_events(STORED))
    added = ', "layer_modes": {}, "emulated": [], "target": null, "layer_plans": {}'
    written = [re.sub(', "(rounding|trainable_parameters)": null', "", e.to_json().replace(added, "")) for e in events]
    assert written == STORED.read_text().splitlines()
    assert next(event for event in events if hasattr(event, "layers")).layers["embedding"].weights.values == 8064
    assert last_update(STORED) == 120


def test_a_number_that_is_not_finite_is_null_and_reads_back():
    write(Validation(math.inf, math.nan, None, False, 1.0))
    assert json.loads(LOG.read_text())["loss"] is None
    (event,) = read_events(LOG)
    assert math.isnan(event.loss) and math.isnan(event.nll) and event.bleu is None
    assert summarize_log([event]).validation_loss is None


@pytest.mark.skipif(os.name == "nt", reason="such a name cannot occur there")
def test_a_file_name_that_is_not_utf8_reads_back():
    write(skip := Skip("loss", [], 2.0, 1.0, {os.fsdecode(b"caf\xe9"): [3]}, 10, False, False, 0.1))
    assert list(read_events(LOG)) == [skip]


def test_unknown_kinds_and_fields_are_passed_over_and_outlast_a_resume():
    text = '{"event": "later", "attempt": 1, "elapsed": 0.1}\n' + ALERT.replace("}", ', "later": 1}')
    LOG.write_text(text)
    assert list(read_events(LOG)) == [Alert("hello", attempt=1, update=1, elapsed=0.5)]
    EventLog(LOG, 1).close()
    assert LOG.read_text() == text


def test_half_a_line_ends_the_log():
    LOG.write_text(ALERT + ALERT[:30])
    assert len(list(read_events(LOG))) == 1


@pytest.mark.parametrize("line", ["[]\n", '{"event": []}\n', '{"event": "step"}\n', ALERT.replace("0.5", '"soon"')])
def test_a_whole_line_that_is_no_event_is_damage(line):
    LOG.write_text(ALERT + line)
    with pytest.raises(InputError, match="damaged at line 2"):
        list(read_events(LOG))
