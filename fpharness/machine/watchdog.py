"""Ending a command whose parent was killed. It runs as a script, with the command's process id as its argument.

Only the parent holds the other end of our standard input, so that closes when the parent dies.
"""

import os
import signal
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 3  # in which a launcher can take its own children along

if __name__ == "__main__":
    sys.stdin.read()
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(int(sys.argv[1]), signal.SIGTERM)
        else:
            os.killpg(int(sys.argv[1]), signal.SIGTERM)
            for _ in range(10 * GRACE_SECONDS):
                time.sleep(0.1)
                os.killpg(int(sys.argv[1]), 0)  # which raises once the group is gone
            os.killpg(int(sys.argv[1]), signal.SIGKILL)
