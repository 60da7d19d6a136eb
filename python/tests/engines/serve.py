"""Usage: serve.py PORT COMMAND, with a request for completions on the standard input.

Starts a server by a shell command, and prints its answer. This runs in namespaces of its own. The
engines open some ports on every interface, and there loopback is the only one. When this ends, so
do all the server's processes.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

SECONDS = 600
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

port, command = sys.argv[1:]
fetch = build_opener(ProxyHandler({})).open


def raise_loopback():
    assert os.getpid() == 1, "run this under unshare, as test_servers.py does"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def wait_for(server):
    deadline = time.monotonic() + SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return fetch(f"http://127.0.0.1:{port}/health", timeout=30)
        time.sleep(1)
    sys.exit("the server did not come up")


if __name__ == "__main__":
    request = Request(
        f"http://127.0.0.1:{port}/v1/completions",
        sys.stdin.buffer.read(),
        {"Content-Type": "application/json"},
    )
    raise_loopback()
    wait_for(subprocess.Popen(command, shell=True, stdout=sys.stderr))
    sys.stdout.buffer.write(fetch(request, timeout=SECONDS).read())
