"""Collects diagnostics, so that one reply names every fault."""

from api_schemas.diagnostics import CompileError, Diagnostic
from compiler.errors import UserError

MAX_DIAGNOSTICS = 200


class Report:
    def __init__(self) -> None:
        self._errors: dict[Diagnostic, None] = {}
        self._warnings: dict[Diagnostic, None] = {}

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(self._warnings)[:MAX_DIAGNOSTICS]

    def error(self, error: UserError) -> None:
        self._errors[error.diagnostic()] = None
        if len(self._errors) >= MAX_DIAGNOSTICS:
            self.raise_errors()

    def warn(self, warning: UserError) -> None:
        self._warnings[warning.diagnostic("warning")] = None

    def raise_errors(self) -> None:
        if self._errors:
            raise CompileError(sorted(self._errors, key=lambda found: (found.line or 0, found.column or 0)))
