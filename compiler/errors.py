"""Faults in what the user sent. Any other exception that leaves the compiler is a bug of ours."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from api_schemas.diagnostics import Diagnostic


@dataclass(frozen=True)
class Location:
    """A place in the source. Both numbers count from 1, the column in characters."""

    line: int
    column: int
    source_line: str


class UserError(Exception):
    """One fault. Code that does not know the place leaves it out, and the caller that knows fills it in."""

    def __init__(self, message: str, hint: str | None = None, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.location = location

    def diagnostic(self, severity: Literal["error", "warning"] = "error") -> Diagnostic:
        place = vars(self.location) if self.location else {}
        return Diagnostic(message=self.message, hint=self.hint, severity=severity, **place)


def suggestion(name: str, known: Iterable[str]) -> str | None:
    """A hint that names the known spellings nearest to `name`, if any is near."""
    near = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.7)
    return f"did you mean {' or '.join(near)}?" if near else None
