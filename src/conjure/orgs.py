"""For running an org from Python, and for writing a deliberation of your own."""

from conjure.effects.programs.org.org_context import Org, Submission, Vote
from conjure.interpreters.orgs.launch import start_org

__all__ = ["Org", "Submission", "Vote", "start_org"]
