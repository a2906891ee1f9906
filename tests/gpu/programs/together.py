"""Let copies of a program begin their timed work at the same moment.

    python together.py PROGRAM.py ARGUMENT ...

Each copy holds a shared lock from its start until it calls `wait`, which so returns once the
slowest has called it. In a program that was started directly, `wait` does nothing.
"""

import fcntl
import os
import sys

_DESCRIPTOR = "TOGETHER_DESCRIPTOR"


def wait():
    if descriptor := os.environ.get(_DESCRIPTOR):
        for operation in (fcntl.LOCK_UN, fcntl.LOCK_EX, fcntl.LOCK_UN):
            fcntl.flock(int(descriptor), operation)


if __name__ == "__main__":
    lock = os.open(sys.argv[1], os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.set_inheritable(lock, True)
    os.environ[_DESCRIPTOR] = str(lock)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
