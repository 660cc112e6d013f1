"""`segment_node` as a child process that exits with its parent, even after a SIGKILL.

Standard input must be a pipe from the parent: the kernel closes it when the parent exits.
"""

import os
import signal
import sys
import threading
import time

from lidarseg_ros.ros.node import main

_SHUTDOWN_TIMEOUT_SECONDS = 10.0


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # an orderly shutdown releases DDS's shared memory
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()
