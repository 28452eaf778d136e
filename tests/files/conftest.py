from tests.files.support import team, watchable
from tests.safety.project import place, project

__all__ = ["place", "project", "team", "watchable"]
