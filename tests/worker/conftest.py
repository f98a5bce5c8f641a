from tests.service.fixtures import client, http, service, start_service
from tests.store.conftest import anyio_backend, redis_url, store

__all__ = ["anyio_backend", "client", "http", "redis_url", "service", "start_service", "store"]
