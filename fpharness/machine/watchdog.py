"""A script that stops a command when the command's parent is killed. Its argument is the command's process id.

Only the parent holds the other end of this script's standard input, so the input closes when the parent dies.
"""

import os
import signal
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 3  # the time that a launcher gets to stop its own children

if __name__ == "__main__":
    sys.stdin.read()
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(int(sys.argv[1]), signal.SIGTERM)
        else:
            os.killpg(int(sys.argv[1]), signal.SIGTERM)
            for _ in range(10 * GRACE_SECONDS):
                time.sleep(0.1)
                os.killpg(int(sys.argv[1]), 0)  # signal 0 raises an OSError once the group has exited
            os.killpg(int(sys.argv[1]), signal.SIGKILL)
