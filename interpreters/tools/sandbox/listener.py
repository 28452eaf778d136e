"""Opens the proxy's port on the sandbox's loopback, hands it out over a Unix socket, and runs the command.

conjure then accepts on that port itself, so no forwarder is left running for the command to kill.
This file is run as a script, in the sandbox.
"""

import os
import signal
import socket
import sys

VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")


def main(descriptor: int, argv: list[str]) -> None:
    with socket.socket(fileno=descriptor) as channel, socket.create_server(("127.0.0.1", 0)) as port:
        socket.send_fds(channel, [b"."], [port.fileno()])
        os.environ.update(dict.fromkeys(VARIABLES, f"http://127.0.0.1:{port.getsockname()[1]}"))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], argv)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
