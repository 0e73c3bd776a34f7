"""One rank that runs several command lines in turn, so that the tests import torch once for all of them."""

import os
import shlex
import sys
from pathlib import Path

from fpharness.cli.main import run
from fpharness.machine.launch import RENDEZVOUS

for number, line in enumerate(sys.argv[1:]):
    os.environ[RENDEZVOUS] = Path(f"rendezvous-{number}").absolute().as_uri()
    if status := run(shlex.split(line)):
        sys.exit(status)
