"""What every route works with."""

from dataclasses import dataclass

from fastapi import Request

from service.settings import ServiceSettings
from store.connection import Store


@dataclass(frozen=True)
class Context:
    store: Store
    settings: ServiceSettings
    compiler: str
    """The compiler's fingerprint."""


def context_of(request: Request) -> Context:
    context: Context = request.app.state.context
    return context
