import select
import signal
import subprocess
import threading

import pytest
from runs import started

from fpharness.cli.streaming import stream_chunks
from fpharness.errors import InputError


def test_a_line_on_an_open_pipe_is_answered_and_a_signal_then_ends_the_wait_cleanly(trained):
    pairs = zip(*((trained / f"test.{kind}").read_text().splitlines(True)[:2] for kind in ("src", "hyp")), strict=True)
    with started("translate", trained, stdin=subprocess.PIPE) as process:
        for source, expected in pairs:
            process.stdin.write(source)
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 180)[0] and process.stdout.readline() == expected
        process.send_signal(signal.SIGHUP)
        assert (process.wait(180), process.stderr.read()) == (128 + signal.SIGHUP, "Stopped by SIGHUP.\n")


def test_lines_that_have_arrived_come_in_one_chunk_and_an_error_reaches_the_reader():
    written, go_on = threading.Event(), threading.Event()

    def lines():
        yield from map(str, range(500))
        written.set()
        go_on.wait()
        raise InputError("line 501")

    chunks = stream_chunks(lines())
    assert written.wait(180) and next(chunks) == [*map(str, range(500))]
    go_on.set()
    with pytest.raises(InputError, match="501"):
        next(chunks)


@pytest.mark.parametrize("count", [0, 10_000, 25_001])
def test_no_line_is_lost_between_chunks(count):
    chunks = list(stream_chunks(map(str, range(count))))
    assert [line for chunk in chunks for line in chunk] == [*map(str, range(count))]
    assert all(0 < len(chunk) <= 10_000 for chunk in chunks)
