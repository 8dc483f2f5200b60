"""A real PostgreSQL server of our own, on a free port of loopback."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import psycopg

# Debian keeps the server's programs off the PATH.
_FOLDERS = [*os.get_exec_path(), *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
PG_CTL = shutil.which("pg_ctl", path=os.pathsep.join(_FOLDERS))
KINDS = ("sqlite", "postgresql")
MISSING = "PostgreSQL is not installed; `.ci/install-postgresql` installs it."


class PostgreSQL:
    def __init__(self, parent=None, is_durable=True):
        """If it is not durable it outlasts its own crash, but not the machine's."""
        assert PG_CTL, MISSING
        self._folder = Path(tempfile.mkdtemp(prefix="meshplan-postgresql-", dir=parent))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        password = secrets.token_hex()
        (self._folder / "password").write_text(password)
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._base_url = f"postgresql://meshplan:{password}@127.0.0.1:{port}/"
        self._options = f"-h 127.0.0.1 -p {port} -k '' -c fsync={is_durable}"
        self._control("init", "-o", "-U meshplan -A password --pwfile=password -E UTF8 --no-sync")
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        self._control("start", "-o", self._options, "-l", "log")

    def crash(self):
        """Ends it with no checkpoint and no word to its clients, so that its start recovers."""
        if (self._folder / "data/postmaster.pid").exists():
            self._control("stop", "-m", "immediate")

    def new_database(self, like=None):
        """The URL of a new database: empty, or a copy of the one at the URL `like`."""
        name = f"test_{secrets.token_hex(6)}"
        template = like.rpartition("/")[2] if like else "template1"
        with psycopg.connect(self._base_url + "postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self._base_url + name

    def _control(self, *arguments):
        command = [PG_CTL, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, user=self._user, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


class Database(NamedTuple):
    url: str
    postgresql: PostgreSQL | None


@contextlib.contextmanager
def new_database(kind):
    """An empty one, of either kind, that shares nothing."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield Database(f"sqlite:///{folder}/meshplan.sqlite", None)
    else:
        with PostgreSQL() as server:
            yield Database(server.new_database(), server)
