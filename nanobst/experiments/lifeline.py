"""`python lifeline.py SCRIPT ARGUMENT...` runs a script, and sends it SIGTERM once its standard input closes.

The parent holds the other end of that pipe, which the system closes however the parent dies.
"""

import os
import runpy
import signal
import sys
import threading
import time

SECONDS_TO_SAVE = 600


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would end the process and run no handler
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a breakpoint() in the script must not wait for ever
    threading.Thread(target=_stop_when_closed, args=[pipe], daemon=True).start()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
