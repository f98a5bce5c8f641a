"""Sends one request over and over. An HTTP library would cost more than the server that is being measured."""

import asyncio
import re
import time
from urllib.parse import urlsplit

_CONNECTIONS = 32


def requests_a_second(url: str, path: str, body: bytes = b"", *, count: int) -> float:
    """Of a GET, or of a POST if there is a JSON body. Every reply must be a 200."""
    address = urlsplit(url)
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
    request, remaining = f"{head}\r\n".encode() + body, iter(range(count))

    async def converse() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for _ in remaining:
            writer.write(request)
            reply = await reader.readuntil(b"\r\n\r\n")
            if not reply.startswith(b"HTTP/1.1 200"):
                raise SystemExit(f"{path} answered: {reply.splitlines()[0].decode()}")
            await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", reply)[0]))
        writer.close()

    async def flood() -> None:
        await asyncio.gather(*(converse() for _ in range(_CONNECTIONS)))

    started = time.perf_counter()
    asyncio.run(flood())
    return count / (time.perf_counter() - started)
