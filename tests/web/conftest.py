from tests.files.support import team
from tests.safety.project import place, project

__all__ = ["place", "project", "team"]
