"""What an operator can set. Each field is also an environment variable, as MESHPLAN_PORT."""

import os
from pathlib import Path
from typing import Any, Literal, Self

import psutil
import sqlalchemy as sa
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from meshplan.schemas.errors import InputError
from meshplan.service.limits import Limits
from meshplan.solver.process.supervisor import DEFAULT_GRACE_S, DEFAULT_MEMORY_SHARE

DEFAULT_PROJECT = "default"
DAY_S = 86_400.0
DRIVERS = {"postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg", "sqlite": "sqlite"}


class Settings(BaseSettings, Limits):
    """The service's settings, from flags and from the environment."""

    model_config = SettingsConfigDict(env_prefix="MESHPLAN_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(
        8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one."
    )
    no_auth: bool = Field(False, description="With no tokens, allows a host beyond loopback.")
    allowed_hosts: str = Field("", description="Further names of this host, separated by commas.")
    data: Path = Field(Path(".meshplan"), description="The folder of the SQLite database.")
    database: str | None = Field(
        None,
        repr=False,
        description="postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE, in place of DATA.",
    )
    workers: int = Field(
        2,
        ge=0,
        le=1024,
        description="The solves that run at once; `meshplan worker` defaults to 1.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe messages to log."
    )

    solver_threads: int | None = Field(
        None, ge=1, description="The threads of one solve; by default the cores / WORKERS."
    )
    solver_memory_bytes: int | None = Field(
        None,
        ge=1,
        description="The memory cap of one solve; by default 80% of the memory / WORKERS.",
    )
    solver_grace_s: float = Field(
        DEFAULT_GRACE_S, ge=0, description="A solve is killed this long after its time limit."
    )
    drain_s: float = Field(
        20.0, ge=0, le=DAY_S, description="After SIGTERM, the time that a running job gets to end."
    )
    heartbeat_s: float = Field(
        1.0, gt=0, le=DAY_S, description="The time between heartbeats. Give every process the same."
    )
    heartbeat_file: Path | None = Field(
        None, description="A file that a worker touches after each heartbeat, for health checks."
    )

    remember_failure_s: float = Field(
        60.0, ge=0, description="How long a failed job answers repeats of its request."
    )
    keep_jobs_s: float = Field(
        7 * DAY_S, gt=0, description="How long an ended job that answers no request is kept."
    )
    keep_unused_s: float = Field(
        30 * DAY_S,
        gt=0,
        description="How long a cached job, a plan or a graph is kept after its last use.",
    )

    @field_validator("log_level", mode="before")
    @classmethod
    def _ignore_case(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level

    @field_validator("database")
    @classmethod
    def _check_database(cls, text: str | None) -> str | None:
        if text is not None:
            _read_url(text)
        return text

    @classmethod
    def resolve(cls, **flags: Any) -> Self:
        """Reads the settings. Flags that are not `None` win over the environment."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name, cause = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            raise InputError(f"Bad setting {name} (MESHPLAN_{name.upper()}): {cause}.") from None

    def with_default(self, name: str, value: object) -> Self:
        """The settings with a command's own default for one that the operator has not given."""
        return self if name in self.model_fields_set else self.model_copy(update={name: value})

    @property
    def database_url(self) -> sa.URL:
        if self.database is None:
            return sa.URL.create("sqlite", database=str(self.data.resolve() / "meshplan.sqlite"))
        return _read_url(self.database)

    @property
    def database_name(self) -> str:
        """The database's name for messages, with no password."""
        if self.database is None:
            return str(self.data)
        url = self.database_url
        return str(url.set(drivername=url.get_backend_name(), query={}))

    @property
    def threads_per_solve(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.solver_threads or max(1, (cores or 1) // max(1, self.workers))

    @property
    def bytes_per_solve(self) -> int:
        share = DEFAULT_MEMORY_SHARE / max(1, self.workers)
        return self.solver_memory_bytes or int(psutil.virtual_memory().total * share)


def _read_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
        url = url.set(drivername=DRIVERS[url.get_backend_name()])
        if url.drivername != "sqlite" or url.database not in (None, "", ":memory:"):
            return url
    except (sa.exc.ArgumentError, KeyError, ValueError):
        pass
    raise ValueError("write it as postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE")
