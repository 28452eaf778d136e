import gc
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """One to spare, since tests also wait for disks and processes."""
    return (os.cpu_count() or 1) + 1


def pytest_collection_finish():
    """Otherwise the collector walks every test and library again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def postgres():
    from tests.postgres import running_postgres

    with running_postgres() as server:
        yield server


@pytest.fixture
def database(postgres, tmp_path, monkeypatch):
    """The URL of an empty one."""
    from conjure.interpreters.store import locations

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield postgres.new_database()
    locations.disconnect_all()
