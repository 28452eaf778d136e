"""From a role's past tasks to a certificate that the cheap model can take its work."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.effects.programs.org.certification import lower_bound
from conjure.effects.turns.router import model_name
from conjure.interpreters.config.roles import Role, Staff
from conjure.interpreters.orgs import exams
from conjure.interpreters.orgs.certificates import persona_digest
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.locations import list_sessions
from conjure.interpreters.store.org_records import Records
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.clock import now
from conjure.projections.samples import Sample, samples
from conjure.support.errors import JournalError

STUDIED = 3
MAX_HELD_OUT = 100
MAX_SESSIONS = 1000
DAY = 24 * 3600 * 1_000_000


@frozen
class Standard:
    threshold: float = 0.8
    min_samples: int = 15
    days: float = 30

    @property
    def needed(self) -> int:
        """Held-out tasks. With fewer, even a perfect score could not pass, so nothing is spent."""
        enough = (n for n in range(1, MAX_HELD_OUT + 1) if lower_bound(n, n) >= self.threshold)
        return max(self.min_samples, next(enough, MAX_HELD_OUT + 1))


def past_tasks(store: Path, org: str, cheap: str) -> dict[str, list[Sample]]:
    """By role, newest first. The cheap model's own answers are no reference for it."""
    found: dict[str, dict[str, Sample]] = {}
    for folder in list_sessions(store)[:MAX_SESSIONS]:
        with suppress(JournalError):  # a damaged log counts as far as it can be read
            if "org" in read_manifest(folder).get("config", ()):
                for sample in samples(JournalReader(folder).events()):
                    if sample.org == org and sample.model != cheap:
                        found.setdefault(sample.role, {}).setdefault(sample.key, sample)
    return {role: list(tasks.values()) for role, tasks in found.items()}


def certify(
    staff: Staff, role: Role, tasks: list[Sample], standard: Standard, store: Path, budget: float | None
) -> dict[str, Any]:
    """Examines one role. A pass is recorded, and a fail revokes the certificate that the role had."""
    # By digest, so that the split is the same each time and nobody chooses it.
    tasks = sorted(tasks[: STUDIED + MAX_HELD_OUT], key=lambda sample: sample.key)
    studied, held, cheap = tasks[:STUDIED], tasks[STUDIED:], staff.routing["cheap"]
    result = {"role": role["role"], "model": cheap, "certified": False, "cost_usd": 0.0, "samples": len(held)}
    if len(held) < standard.needed:
        need = f"{STUDIED} to study and {standard.needed} to hold out"
        return result | {"reason": f"It has {len(tasks)} distinct past tasks, and needs {need}."}
    args = {
        "prompt": role["spec"]["role_prompt"],
        "cheap": cheap,
        "strong": model_name(staff.routing, "strong", role["model"]),
        "studied": [{"task": one.task, "answer": one.answer} for one in studied],
        "held_out": [{"task": one.task, "answer": one.answer} for one in held],
    }
    exam = exams.sit(staff.config, store / "exams", "Examine", args, budget)
    passed, records = exam["result"]["passed"], Records(store)
    bound = lower_bound(passed, len(held))
    result |= {
        "certified": bound >= standard.threshold,
        "passed": passed,
        "lower_bound": round(bound, 4),
        "cost_usd": exam["cost_usd"],
        "session": f"exams/sessions/{exam['session']}",
        "reason": f"{passed} of {len(held)} passed, so its pass rate is at least {bound:.1%} with 95% "
        f"confidence. It needs {standard.threshold:.1%}.",
    }
    if result["certified"]:
        result |= {"id": secrets.token_hex(4), "expires": now() + round(standard.days * DAY)}
        more = {"persona": persona_digest(role["persona"]), "guidance": exam["result"]["guidance"]}
        records.certify(result | more | {"org": staff.org.name})
    else:
        for earlier in records.certificates(staff.org.name):
            if earlier["role"] == role["role"]:
                records.review(earlier["id"], earlier["checked"], "it failed a later exam")
    return result
