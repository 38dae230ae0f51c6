"""One worker process, as its parent sees it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import cloudpickle

from streamload.concurrency import messages, worker_main

if sys.platform == "linux":
    import fcntl

cloudpickle.register_pickle_by_value(messages)
cloudpickle.register_pickle_by_value(worker_main)

_START = """import sys, multiprocessing.connection as c
parent = getattr(c, "PipeConnection", c.Connection)(int(sys.argv[1]))
sys.path[:], sys.argv[:] = parent.recv()
parent.recv()(parent, *parent.recv())"""
"""A new interpreter, which unlike a fork is safe beside threads and CUDA, and does not run the user's script again."""
_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 27)}
"""glibc would give back the memory of each call's results, and have the next call's pages cleared one by one."""


class WorkerProcess:
    """It answers requests in their order. The next is sent while it works, so that it never waits for our GIL."""

    def __init__(self, shared: int | None) -> None:
        """`shared` is the descriptor of the shared memory."""
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        self.began: float | None = time.perf_counter()
        """When it was started, until that has been counted."""
        options: dict[str, Any]
        with theirs, lifeline:
            if sys.platform == "win32":
                os.set_handle_inheritable(theirs.fileno(), True)
                options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})}
            else:  # In a group of its own, it can be killed with its children.
                passed = [theirs.fileno(), lifeline.fileno(), *([] if shared is None else [shared])]
                options = {"pass_fds": passed, "process_group": 0}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env={**_KEPT_MEMORY, **os.environ, **_ONE_CORE},
                **options,
            )
            if sys.platform == "linux":  # The kernel kills the group when our end closes, whatever holds its GIL.
                fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self._process.pid)
                fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        self.pid, self.calls = self._process.pid, 0
        """`calls` counts those that it has been given and has not answered."""
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._work: bytes | None = None
        self._is_killed = False

    def ask(self, work: bytes, request: Any) -> Any:
        """Its reply, from this pickled function. Raises `EOFError` or `OSError` if it has died."""
        with self._sending:
            if self._work is None:
                self._connection.send((sys.path, sys.argv))
                self._connection.send_bytes(messages.pickled(worker_main.serve))
                self._connection.send((os.getpid(), bytes(multiprocessing.current_process().authkey)))
            self._connection.send((None if work is self._work else work, *request))
            self._work = work
            self._receiving.acquire()  # Before the next can be sent, so that each thread gets its own reply.
        try:
            while not self._connection.poll(0.2):  # A child of it may hold the pipe open.
                if self._process.poll() is not None:
                    raise EOFError
            return self._connection.recv()
        finally:
            self._receiving.release()

    def kill(self) -> None:
        if sys.platform != "win32" and not self._is_killed:  # Later, its number may be another's.
            self._is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def wait(self) -> int:
        """Its exit code, once it has ended."""
        return self._process.wait()
