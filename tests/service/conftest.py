import os

import pytest

from conjure.aio import Sessions
from conjure.testing import ModelServer
from tests.service import desk


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "project").mkdir()
    for name in [
        name for name in os.environ if name.endswith("_KEY") or name.startswith(("CONJURE_S", "XDG"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.real)])
def store(request, tmp_path):
    return request.getfixturevalue("database") if request.param == "postgres" else str(tmp_path / "store")


@pytest.fixture
def model():
    with ModelServer(desk.respond) as server:
        yield server


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture
def service(store, model, ledger):
    """Each call gives another replica."""

    def make(config=None, **options):
        options = {"store": store, "toolkits": desk.TOOLKITS, "deps": ledger, "drain_s": 0, **options}
        return Sessions(config or desk.config_for(model.llm()), **options)

    return make
