"""An agent's window if given an address, and otherwise the popup."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from conjure.cli.server.daemon import find
from conjure.cli.terminal.tmux import SESSION_VARIABLE, Tmux
from conjure.support.errors import SessionClosed


def main() -> None:
    if (client := find(Path(os.environ[SESSION_VARIABLE]))) is None:
        return
    print("Opening…", flush=True)
    tmux = Tmux(client)
    with suppress(SessionClosed):
        if sys.argv[1:]:
            from conjure.cli.terminal.windows.agent import run_window

            run_window(client, tmux, sys.argv[1])
        else:
            from conjure.cli.terminal.windows.popup import run_popup

            run_popup(client, tmux)


if __name__ == "__main__":
    main()
