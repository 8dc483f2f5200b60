"""What an operator can set. Each field is also an environment variable, as MESHPLAN_PORT."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from meshplan.schemas.errors import InputError
from meshplan.solver.supervisor import DEFAULT_GRACE_S

DEFAULT_PROJECT = "default"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MESHPLAN_", frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    no_auth: bool = False
    data: Path = Path(".meshplan")
    workers: int = Field(2, ge=0, le=1024)

    solver_threads: int | None = Field(None, ge=1)
    solver_memory_bytes: int | None = Field(None, ge=1)
    solver_grace_s: float = Field(DEFAULT_GRACE_S, ge=0)
    heartbeat_s: float = Field(1.0, gt=0)
    remember_failure_s: float = Field(60.0, ge=0)

    max_body_bytes: int = Field(128 * 2**20, ge=1)
    max_time_limit_s: float = Field(3600.0, gt=0)

    @classmethod
    def resolve(cls, **flags: Any) -> Self:
        """Flags that are not `None` win over the environment."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise InputError(
                f"Bad setting {name} (MESHPLAN_{name.upper()}): {problem['msg']}."
            ) from None

    @property
    def database_url(self) -> str:
        return f"sqlite:///{self.data.resolve() / 'meshplan.sqlite'}"
