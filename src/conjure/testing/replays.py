"""A recorded run as a test that needs no network."""

from pathlib import Path

from conjure.interpreters.records.regression import first_altered_request
from conjure.interpreters.records.verify import verify
from conjure.interpreters.runtime.opening import ConfigSource, PathLike, loaded
from conjure.interpreters.session.setup import Functions


def assert_replays(
    session_dir: PathLike, *, config: ConfigSource | None = None, toolkits: Functions | None = None
) -> None:
    """Fails, with a diff, unless the log follows from its inputs and `config` would alter no request."""
    __tracebackhide__ = True
    found = verify(Path(session_dir))
    divergence = found.divergence
    if divergence is None and config is not None:
        divergence = first_altered_request(Path(session_dir), loaded(config, toolkits or ()), toolkits)
    if divergence:
        raise AssertionError(f"{session_dir}, {divergence}")
    if found.unchecked:
        raise AssertionError(f"{session_dir} is not verified. {' '.join(found.unchecked)}")
