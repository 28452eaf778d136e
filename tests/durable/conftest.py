import pytest

from tests.config.place import place  # noqa: F401


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(place):  # noqa: F811
    pass
