from tests.service.fixtures import client, http, service, start_service

__all__ = ["client", "http", "service", "start_service"]
