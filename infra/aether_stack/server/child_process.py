"""A child process that serves requests on an inherited Unix socket, and exits when its parent does."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BACKGROUND_NICE_VALUE = 10
# Linux lets unprivileged processes change one autogroup every 0.1 s, system-wide.
_AUTOGROUP_ATTEMPTS, _AUTOGROUP_RETRY_SECONDS = 5, 0.1


@dataclass(frozen=True)
class ChildServer:
    process: subprocess.Popen[bytes]
    socket_path: str

    def kill_process(self) -> None:
        self.process.kill()
        self.process.communicate()
        remove_socket_directory(self.socket_path)


def start_child_server(module: str, environment: dict[str, str], stdout: int | None = None) -> ChildServer:
    """Run `module`, which must call `inherit_listener`. Connections queue until it accepts them."""
    # TMPDIR may exceed the length limit of a socket path.
    socket_path = f"{tempfile.mkdtemp(prefix='aether-', dir='/tmp')}/http"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen(128)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=stdout,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # only the parent handles Ctrl-C, because it may need to flush runs first
        )
    return ChildServer(process, socket_path)


def inherit_listener(on_parent_exit: Callable[[], object]) -> socket.socket:
    """Return the child's listener, and call `on_parent_exit` when the parent and its forks have exited."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    socket_path = listener.getsockname()

    def wait_for_parent_exit() -> None:
        os.read(0, 1)  # the parent never writes, and the kernel closes the pipe even if it is killed
        remove_socket_directory(socket_path)
        on_parent_exit()

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    return listener


def lower_process_priority(pid: int) -> None:
    """Lower the CPU priority of the session leader `pid`, so that checks take precedence under load."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, BACKGROUND_NICE_VALUE)
        for _ in range(_AUTOGROUP_ATTEMPTS):
            with suppress(BlockingIOError):
                # Linux divides CPU time between sessions (autogroups) first.
                Path(f"/proc/{pid}/autogroup").write_text(str(BACKGROUND_NICE_VALUE))
                return
            time.sleep(_AUTOGROUP_RETRY_SECONDS)


def remove_socket_directory(socket_path: str) -> None:
    shutil.rmtree(Path(socket_path).parent, ignore_errors=True)
