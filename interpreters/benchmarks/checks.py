"""Whether a trial passed. A command and a judge each have a session, so that neither is repeated."""

import json
from pathlib import Path

from attrs import evolve, frozen

from conjure.effects.programs.keys import digest
from conjure.effects.verdicts import notes_of, verdict
from conjure.interpreters.benchmarks import files, matching
from conjure.interpreters.benchmarks.sessions import UNSCORED, Job, Row, Sessions
from conjure.interpreters.benchmarks.tasks import Task, beside
from conjure.interpreters.config.model import Config
from conjure.interpreters.orgs.exams import starter
from conjure.interpreters.runtime import overrides
from conjure.interpreters.store import folders
from conjure.interpreters.store.places import original_of
from conjure.interpreters.trees.lasting import OWN
from conjure.interpreters.trees.plain_copies import remove
from conjure.kernel.ids import ROOT
from conjure.support.errors import AgentFailed
from conjure.support.values import as_text, clip

JUDGING = "judge-"  # how the names of a judge's sessions begin
_SHELL = ("Write", "Bash")


@frozen
class Checks:
    sessions: Sessions
    config: Config  # its default model judges, and its `sandbox` confines commands
    tasks_file: Path
    is_dry_run: bool
    repeats_commands: bool  # they cost nothing, and what they need may have been installed since

    def fault(self, task: Task, trial: Row) -> str | None:
        """The first check that it fails, the cheapest first."""
        if trial["status"] != "done":
            return trial["reason"] or "It gave no result."
        answer = matching.answer_in(task, "" if trial["result"] is None else trial["result"])
        if answer is None:
            return f"Nothing in it matches {clip(task.extract or '', 80)}"
        return (
            matching.mismatch_of(task, answer)
            or (self._command(task, trial["session"], as_text(answer)) if task.command else None)
            or (self._judge(task, trial["session"], as_text(answer)) if task.criteria else None)
        )

    def _command(self, task: Task, trial: str, answer: str) -> str | None:
        """It runs in a copy, so that a later check finds the files as the trial left them."""
        if self.is_dry_run:
            return "A dry run runs no command."
        source, tests = self.sessions.path(trial), beside(self.tasks_file, task.tests) if task.tests else None
        key = [trial, task.command, answer, tests and files.listing(tests)]
        name = f"command-{digest(json.dumps(key, sort_keys=True))}"
        folder = self.sessions.path(name)
        if self.repeats_commands or not self.sessions.ended(name):  # one that was cut off starts afresh
            remove(folder)
        job = Job(
            name,
            evolve(overrides.with_budget(self.config, None), org=None, root=None),
            starter("Check", {"command": task.command, "text": answer}, _SHELL),
            lambda workspace: files.lay_out(workspace, tests, source / OWN),
            original_of(source, folders.read_manifest(source)),
        )
        report, _ = self.sessions.finish(job)
        if report["status"] != "done":
            remove(folder)
            raise AgentFailed(f"The check's command could not be run: {report['reason']}")
        remove(folder / OWN)
        return None if report["result"]["ok"] else f"The command failed: {report['result']['notes']}"

    def _judge(self, task: Task, trial: str, answer: str) -> str | None:
        """It is not told which arm wrote the answer."""
        paper = f"TASK:\n{task.task}\n\nCRITERIA:\n{task.criteria}\n\nANSWER TO GRADE:\n{answer}"
        name = JUDGING + digest([trial, paper, self.config.models.default])
        begin = starter("Grade", {"judge": None, "papers": [paper]})
        _, state = self.sessions.finish(Job(name, evolve(self.config, org=None, root=None), begin))
        judges = [agent for agent in state.agents.values() if agent.id != ROOT]
        if (decision := verdict(review := judges[0].answer if judges else None)) is None:
            self.sessions.set_aside(name)
            why = next((judge.failure for judge in judges if judge.failure), "")
            raise AgentFailed(f"The judge gave no verdict. Try another --judge. {why}".strip(), code=UNSCORED)
        return None if decision else f"The judge failed it. {clip(notes_of(review), 1000)}".strip()
