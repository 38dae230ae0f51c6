"""The two ways to take a reply's body. Both keep every byte that came before a break."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

from aiohttp import ClientResponse, StreamReader

if TYPE_CHECKING:
    from aiohttp.client_proto import ResponseHandler

_NEEDED_OF_THE_HANDLER = "transport", "start_timeout", "connection_lost"
_NEEDED_OF_THE_CONTENT = "read_nowait", "wait_eof", "feed_eof"


async def pieces_of(response: ClientResponse) -> AsyncGenerator[bytes, None]:
    """The body in the pieces in which it arrives."""
    content = response.content
    try:
        async for data, _ in content.iter_chunks():
            yield data
    except Exception:
        # aiohttp raises ahead of what it has buffered. If every reply is cut early, that is all there is.
        if getattr(content, "_buffer_offset", None) == 0:
            yield b"".join(getattr(content, "_buffer", ()))
        raise


def fits(response: ClientResponse, out: memoryview) -> bool:
    """Whether `receive_into` can take this body. It needs parts of aiohttp that a later release may lack."""
    handler = getattr(response.connection, "protocol", None)
    return (
        "Transfer-Encoding" not in response.headers
        and response.content_length == len(out)
        and response.content.exception() is None
        and all(hasattr(handler, name) for name in _NEEDED_OF_THE_HANDLER)
        and all(hasattr(response.content, name) for name in _NEEDED_OF_THE_CONTENT)
    )


async def receive_into(response: ClientResponse, out: memoryview, advance: Callable[[int], None]) -> None:
    """Has the socket write straight to `out`. Without aiohttp's three copies, a pass is a fifth faster."""
    content, filled = response.content, 0
    while data := content.read_nowait():
        out[filled : filled + len(data)] = data
        filled += len(data)
        advance(len(data))
    handler = response.connection.protocol if response.connection else None
    if filled == len(out):
        return
    if handler is None or handler.transport is None:
        raise ConnectionError
    receiver = _Receiver(handler.transport, handler, content, out[filled:], advance)
    try:
        await content.wait_eof()
    finally:
        receiver.hand_back()


class _Receiver(asyncio.BufferedProtocol):
    """Takes one body in place of aiohttp's handler, which still reports stalls and breaks, and pools the socket."""

    def __init__(
        self,
        transport: asyncio.Transport,
        handler: "ResponseHandler",
        content: StreamReader,
        out: memoryview,
        advance: Callable[[int], None],
    ) -> None:
        self._transport, self._handler, self._content = transport, handler, content
        self._out, self._advance = out, advance
        self._active = True
        self._switch_to(self)

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        # uvloop picks between the two kinds of protocol when it starts to read.
        reading = not self._transport.is_closing()
        if reading:
            self._transport.pause_reading()
        self._transport.set_protocol(protocol)
        if reading:
            self._transport.resume_reading()

    def hand_back(self) -> None:
        """Returns the socket to aiohttp's handler."""
        if self._active:
            self._active = False
            self._switch_to(self._handler)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._out

    def buffer_updated(self, nbytes: int) -> None:
        self._out = self._out[nbytes:]
        self._advance(nbytes)
        if self._out:
            self._handler.start_timeout()
        else:
            self.hand_back()
            self._content.feed_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._active = False
        self._handler.connection_lost(exc)
