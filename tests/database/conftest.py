import tempfile

import pytest

from tests.database.postgres import Server


@pytest.fixture(scope="session")
def server():
    with tempfile.TemporaryDirectory() as folder:
        running = Server(folder)
        running.start()
        yield running
        running.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request):
    """Where a database of each kind can be made."""
    if request.param == "sqlite":
        return "a.db"
    return request.getfixturevalue("server").new_database()
