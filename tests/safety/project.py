"""A project folder with a conjure.yaml, whose model does what its mail says."""

import json
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.interpreters.records.verify import verify
from conjure.projections.audit import audit
from conjure.testing.server import ModelServer
from tests.config.place import place  # noqa: F401
from tests.files.stored import everything_in
from tests.tools.sessions import obey

ALLOW = dict.fromkeys(("Write", "Edit"), "allow")


class Project:
    def __init__(self, server):
        self.server, self.opened, self.config = server, [], {}
        self.work = Path("work").resolve()
        self.work.mkdir()

    def write(self, root=(), **sections):
        """Writes conjure.yaml afresh."""
        tools = ["primitive", "filesystem", "toolkit"]
        root = {"role_prompt": "First prompt.", "tools": tools, "sandbox_dir": "work", **dict(root)}
        self.config = {"llms": {"default": self.server.llm()}, "root": root, **sections}
        self.config["runtime"] = {"durability": "os", **sections.get("runtime", {})}
        Path("conjure.yaml").write_text(json.dumps(self.config, indent=1))

    def start(self, root=(), *, toolkits=None, **sections):
        self.write(root, **sections)
        return self.keep(Runtime.from_config("conjure.yaml", session_id="s", toolkits=toolkits))

    def resume(self, rt, **options):
        rt.shutdown()
        return self.keep(Runtime.resume(rt.session_dir, **options))

    def keep(self, rt):
        self.opened.append(rt)
        return rt

    def everything_kept_or_sent(self, *holders):
        """`holders` are workspace files with a secret in them, which the record keeps as they are."""
        stored = everything_in(".conjure", holders)
        return json.dumps([stored, [request.body for request in self.server.requests]])


@pytest.fixture
def project(place):  # noqa: F811
    """Afterwards each session must verify and pass its audit."""
    with ModelServer(obey) as server:
        made = Project(server)
        try:
            yield made
        finally:
            for rt in made.opened:
                rt.shutdown()
    for folder in {rt.session_dir for rt in made.opened if rt.session_dir.exists()}:
        assert (checked := verify(folder)).ok, str(checked.divergence)
        assert audit(Runtime.replay(folder).events())["violations"] == []


def read(path):
    return "Read", {"path": path}


def write(path, content):
    return "Write", {"path": path, "content": content}


def edit(path, old, new, **more):
    return "Edit", {"path": path, "old_string": old, "new_string": new, **more}
