"""What one connection may cost before any route sees it. Uvicorn bounds neither its headers nor its silence."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEADER_BYTES = 64 << 10


class BoundedConnection(HttpToolsProtocol):
    """It is cut once it has waited for its client, and got no further, through a whole period of `stall_seconds`.

    That frees what the request holds, such as an artifact that is kept from eviction while it is downloaded.
    """

    def __init__(self, *arguments: Any, stall_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stall_seconds = stall_seconds
        self._steps = 0  # headers count only once they are whole, so that to trickle them is to stall
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        steps = self._steps
        super().data_received(data)
        self._header_bytes = self._header_bytes + len(data) if self._steps == steps else 0
        if self._header_bytes > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the URL and the headers are over the limit of {MOST_HEADER_BYTES >> 10} KiB")

    def on_headers_complete(self) -> None:
        self._steps += 1
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._steps += 1
        super().on_body(body)

    def resume_writing(self) -> None:
        self._steps += 1
        super().resume_writing()

    def _watch(self, stuck_at: tuple[int, int] | None) -> None:
        unsent, request = self.transport.get_write_buffer_size(), self.cycle
        awaits_bytes = request is None or request.response_complete or (request.more_body and not self.flow.read_paused)
        place = (self._steps, unsent) if unsent or awaits_bytes else None
        if place and place == stuck_at:
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(self._stall_seconds, self._watch, place)
