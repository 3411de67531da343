"""What the raylet runs in place of a worker: fork_request.py SOCKET SCRIPT ARGUMENTS...

It asks the fork server for a process that runs the script, and ends. It imports little, as every worker waits for it.
"""

import marshal
import os
import resource
import socket
import sys

if __name__ == "__main__":
    address, *command = sys.argv[1:]
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            server.sendall(marshal.dumps((command, dict(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE))))
            server.shutdown(socket.SHUT_WR)
            forked = bool(server.recv(1))
    except OSError:
        forked = False
    if not forked:  # A run must be able to replace its workers even if the fork server has been killed.
        os.execv(sys.executable, [sys.executable, *command])
