"""What one session protects."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.interpreters.config.model import Config


@frozen
class Protection:
    config: Config | None = None
    store: Path | None = None
    functions: tuple[Callable[..., Any], ...] = ()

    @classmethod
    def of(
        cls, config: Config | None, store: Path | None, functions: Iterable[Callable[..., Any]] = ()
    ) -> "Protection":
        # Without a store of our own, the config's may still hold other sessions.
        return cls(config, store or (config.store_dir if config else None), tuple(functions))
