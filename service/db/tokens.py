"""Bearer tokens. They are long and random, so one SHA-256 is all the hashing that they need."""

import hashlib
import re
import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.service.db.tables import tokens

REFRESH_S = 0.5
"""A server reads the tokens again once its copy is this old. A change waits that long for it."""


class TokenInfo(NamedTuple):
    """What may be shown of a token."""

    id: str
    project: str
    created_at: datetime
    state: Literal["active", "revoked"]


class Keyring(NamedTuple):
    """The tokens at one moment."""

    is_empty: bool
    project_by_digest: dict[str, str]

    def project_of(self, token: str) -> str | None:
        return self.project_by_digest.get(_digest(token))


class Tokens:
    """The stored tokens."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def create(self, project: str) -> str:
        """Makes a token, which cannot be recovered later. Its middle part is its id."""
        if not re.fullmatch("[a-z0-9][a-z0-9._-]{0,62}", project):
            raise InputError(
                f"{project!r} is no name for a project. Use up to 63 lower-case letters, digits, "
                "dots, dashes and underscores, beginning with a letter or a digit."
            )
        token_id = secrets.token_hex(6)
        token = f"mp_{token_id}_{secrets.token_hex(32)}"
        row = {"id": token_id, "project": project, "digest": _digest(token)}
        self._change(tokens.insert().values(created_at_s=time.time(), **row))
        return token

    def revoke(self, token_or_id: str) -> None:
        token_id = token_or_id.strip().removeprefix("mp_").partition("_")[0]
        if token_id not in {token.id for token in self.all()}:
            raise InputError("There is no such token. `meshplan tokens list` gives their ids.")
        update = tokens.update().filter_by(id=token_id, revoked_at_s=None)
        self._change(update.values(revoked_at_s=time.time()))

    def all(self) -> list[TokenInfo]:
        return [
            TokenInfo(
                row.id,
                row.project,
                datetime.fromtimestamp(row.created_at_s, UTC),
                "active" if row.revoked_at_s is None else "revoked",
            )
            for row in self._rows()
        ]

    def keyring(self) -> Keyring:
        rows = self._rows()
        active = {row.digest: row.project for row in rows if row.revoked_at_s is None}
        return Keyring(is_empty=not rows, project_by_digest=active)

    def _rows(self) -> Sequence[sa.Row[Any]]:
        with self._engine.connect() as connection:
            return connection.execute(tokens.select().order_by(tokens.c.created_at_s)).all()

    def _change(self, statement: sa.Executable) -> None:
        with self._engine.begin() as transaction:
            transaction.execute(statement)
        time.sleep(REFRESH_S)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
