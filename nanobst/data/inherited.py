"""Part a forked process from the files and connections that it shares with its parent, on Linux."""

import os
import socket
import stat
from contextlib import suppress


class Inherited:
    """Make it just before the fork, and call `detach` in the child."""

    def __init__(self) -> None:
        self.open: list[tuple[int, os.stat_result, int]] = []  # descriptor, what it is, position in a file
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:
            with suppress(OSError):  # the listing's own has been closed
                status = os.fstat(descriptor)
                position = os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
                self.open.append((descriptor, status, position))

    def detach(self) -> None:
        """Each file is opened again, for a position of its own. A pipe or a socket cannot be, and is cut."""
        import fcntl  # which Windows lacks

        self.dead_end, self.listener = socket.socketpair()
        self.listener.shutdown(socket.SHUT_WR)
        for descriptor, status, position in self.open:
            path = f"/proc/self/fd/{descriptor}"
            if not (os.path.exists(path) and os.path.samestat(status, os.fstat(descriptor))):
                continue
            is_a_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISREG(status.st_mode) and not is_a_log:
                with open(path, "rb", buffering=0) as own:  # read-only, or all would write one scratch file
                    own.seek(position)
                    os.dup2(own.fileno(), descriptor)
            elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                os.dup2(self.dead_end.fileno(), descriptor)

    def was_missed(self) -> bool:
        """Whether the child has written to a connection that was cut, even if it hid the failure."""
        with suppress(BlockingIOError):
            self.listener.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return True
        return False
