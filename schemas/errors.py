"""The one exception tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshplan.schemas.summary import Summary


class MeshplanError(Exception):
    """Base of every error that meshplan raises on purpose."""


class InputError(MeshplanError):
    """A document, model or argument is wrong. The message names the cause and the cure."""


class InvalidPlanError(MeshplanError):
    """The verifier rejected a plan."""


class MissingExtraError(MeshplanError):
    """An optional dependency is not installed. The message names the install command."""


class NoPlanError(MeshplanError):
    """A solve ended without a plan; `summary.status` is `infeasible` or `unknown`."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary
