"""Where the process starts: the `conjure` script, and `python -m conjure.cli` for our own children."""

from conjure.cli.common.loading import interrupt_ends_process


def start() -> None:
    with interrupt_ends_process():
        from conjure.cli.commands.main import main
    main()


if __name__ == "__main__":
    start()
