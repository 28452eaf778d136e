"""The text of what a user hands us: a file, or standard input."""

import json
import re
from pathlib import Path

from conjure.support.errors import ConfigError

MAX_FILE_BYTES = 1024 * 1024


def decode(data: bytes, source: str, errors: str = "strict") -> str:
    """Any Unicode encoding, with LF line ends. Others are refused, as they could only be guessed."""
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data), errors))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise ConfigError(f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_text(path: Path, errors: str = "strict", *, most: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most:
        raise ConfigError(f"{path}: it is larger than {most >> 20} MB, which is the most that conjure reads.")
    return decode(data, str(path), errors)
