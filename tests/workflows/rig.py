"""Workflows in a real session, against the strict model server."""

import threading
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from conjure import Runtime
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.load import load_config
from conjure.interpreters.records.verify import verify
from conjure.interpreters.runtime.workflows import resume_workflow, start_workflow
from conjure.projections.summary import summary
from conjure.projections.workflow import Workflows
from conjure.testing.server import ModelServer, http_error, say
from tests.cli.shell import write_config

# Output alone is priced, at a cent a token, and a reply is capped at ten: a call holds and costs $0.10.
PRICING = {"input": 0, "output": 10_000}


def prompt_of(request):
    return request.last_user.splitlines()[-1]


class Rig(ModelServer):
    """Answers a prompt with itself in capitals. One that holds a word of `held` waits for `release`."""

    def __init__(self):
        super().__init__(self.echo, pricing=PRICING)
        self.held, self.broken, self.release = set(), {"broken"}, threading.Event()
        self.folder = Path(".conjure/store/sessions/s").resolve()

    def __enter__(self):
        super().__enter__()
        self.configure()
        return self

    def configure(self, runtime=None, **sections):
        llm = self.llm(max_tokens=10, max_concurrency=64)
        llms = {"default": llm, "other": {**llm, "model": "other-model"}}
        write_config(llms=llms, runtime={"durability": "os", **(runtime or {})}, **sections)

    def echo(self, request):
        words = set(prompt_of(request).split())
        if words & self.broken:
            return http_error(400, "this request is no good")
        answer = say(prompt_of(request).upper()).with_usage(input=1, output=10)
        return answer.after(self.release) if words & self.held else answer

    def prompts(self, since=0):
        return sorted(prompt_of(request) for request in self.requests[since:])

    @contextmanager
    def started(self, source, *, name="script.py", args=None, first=()):
        script = Script(dedent(source).strip(), name, args)
        if self.folder.exists():
            rt = resume_workflow(self.folder, script, first=first)
        else:
            rt = start_workflow(load_config("conjure.yaml"), script, session_id="s")
        with rt:
            yield rt
        self.check(rt)

    def run(self, source, **options):
        with self.started(source, **options) as rt:
            rt.wait_settled(timeout_s=120)
            return summary(rt.state, "s")

    def check(self, rt):
        report = verify(rt.session_dir)
        assert report.ok and not report.notes, (str(report.divergence), report.notes)
        assert Runtime.replay(rt.session_dir).state == rt.state

    def view(self):
        return Workflows(Runtime.replay(self.folder).events()).view()[-1]

    def most_at_work(self):
        """By the log, since the server's own count falls only after its answer is out."""
        working, most = set(), 0
        for event in Runtime.replay(self.folder).events():
            if event.wire == "spawned" and event.engine != "program":
                working.add(event.agent)
            elif event.wire == "terminated":
                working -= set(event.agents)
            most = max(most, len(working))
        return most

    def agents(self):
        return Runtime.replay(self.folder).state.agents


def until(rt, condition):
    """Waits until the session's events satisfy a condition."""
    changed = threading.Event()
    stop = rt.subscribe(lambda event: changed.set())
    while changed.clear() or not condition(rt.events()):
        assert changed.wait(60)
    stop()


def until_done(rt, count):
    """Waits until the script has been given this many results."""

    def reached(events):
        views = Workflows(events).view()
        return views and views[-1]["counts"]["done"] + views[-1]["counts"]["reused"] >= count

    until(rt, reached)
