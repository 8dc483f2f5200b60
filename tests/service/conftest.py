"""Every test that takes `kind`, or a fixture that does, runs on both databases."""

import contextlib
import functools
import os
import shutil

import pytest

from meshplan.service.db.connections import connect
from meshplan.service.db.migrations import migrate
from meshplan.service.settings import Settings
from tests.service.desk import Desk
from tests.service.inside import Inside
from tests.service.postgresql import KINDS, MISSING, PG_CTL, PostgreSQL
from tests.service.running import Server


class Databases:
    def __init__(self, new_folder, postgresql):
        self._new_folder = new_folder
        self.postgresql = postgresql
        self._templates = {}

    def empty(self, kind):
        if kind == "sqlite":
            return f"sqlite:///{self._new_folder()}/meshplan.sqlite"
        return self.postgresql().new_database()

    def migrated(self, kind):
        if kind not in self._templates:
            self._templates[kind] = self.empty(kind)
            migrate(Settings(database=self._templates[kind]))
        if kind == "postgresql":
            return self.postgresql().new_database(like=self._templates[kind])
        url = self.empty(kind)
        shutil.copy(*(name.removeprefix("sqlite:///") for name in (self._templates[kind], url)))
        return url


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="package")
def databases(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def postgresql():
            if not PG_CTL:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
            return stack.enter_context(PostgreSQL(is_durable=False))

        yield Databases(lambda: tmp_path_factory.mktemp("data"), postgresql)


@pytest.fixture
def database(databases, kind):
    """The URL of a database of the test's own."""
    return databases.migrated(kind)


@pytest.fixture
def desk(database):
    settings = Settings(database=database)
    engine = connect(settings)
    yield Desk(engine, settings)
    engine.dispose()


@pytest.fixture
def inside(database):
    """Makes APIs with given settings, in this process and with no workers."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Inside(database, **settings))


@pytest.fixture(scope="package")
def servers(databases):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(kind):
            return stack.enter_context(Server(databases.empty(kind), max_body_bytes=2**20))

        yield server


@pytest.fixture
def server(servers, kind):
    """Shared, so each test plans a graph of its own."""
    return servers(kind)
