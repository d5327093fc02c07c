import pytest

from .crew import Crew


@pytest.fixture(scope="package")
def crews(tmp_path_factory):
    """`crews(n)` is a crew of n ranks."""
    running = {}

    def crew(size):
        if size in running and not running[size].is_sound:
            running.pop(size).close()
        if size not in running:
            running[size] = Crew(size, tmp_path_factory.mktemp("crew"))
        return running[size]

    yield crew
    for crew in running.values():
        crew.close()
