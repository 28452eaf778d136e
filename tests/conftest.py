import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
