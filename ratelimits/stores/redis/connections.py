"""Held connections to one Redis server, for threads, greenlets and event loops alike.

redis-py opens a connection (TLS, credentials, database). After that we only write a command and read its
reply, which costs a fraction of redis-py's own path, can wait on an event loop, and never sends twice.
"""

import asyncio
import os
import queue
import select
import socket
import ssl
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import hiredis
import redis

MAX_LINKS = 32
_FITS_BUFFER = 8192
_LONGEST_QUEUE = 2.0  # Seconds past the timeout. It ends the wait of sync code that blocks the holders' event loop.
_EAGER_SECONDS, _LONGEST_REST = 0.0001, 255
_LOOKS = range(1000)  # Ends the looking even on a frozen clock.
_ASKING = hiredis.pack_command(("ASKING",))
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError)


class Link:
    def __init__(
        self, connection: redis.connection.AbstractConnection, timeout: float, on_close: Callable[[], None]
    ) -> None:
        connection.connect()  # type: ignore[no-untyped-call]
        self._connection = connection  # It closes the socket when it is dropped, and knows about forks.
        self._socket = cast(socket.socket, connection._sock)
        self._socket.setblocking(False)
        self._timeout = timeout
        self._reader = hiredis.Reader(notEnoughData=_NOT_READY)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        # gevent's poll sees nothing unless it may wait.
        self._is_native = type(self._poll).__module__ == "select"
        self._rest = self._next_rest = 0  # Calls to let pass before looking eagerly: now, and after a miss.
        self._on_close = weakref.finalize(self, on_close)  # Also if a cancelled task drops the link.

    def close(self) -> None:
        self._connection.disconnect()  # type: ignore[no-untyped-call]
        self._on_close()

    def is_quiet(self) -> bool:
        """False if the server hung up while the link was idle. Once a command is sent it is too late to ask."""
        if self._is_native and not self._poll.poll(0):
            return True
        try:
            self._socket.recv(1)
        except _NOT_READY:
            return True
        except OSError:
            pass
        return False

    async def call(self, command: bytes, aio: bool) -> Any:
        if len(command) <= _FITS_BUFFER:
            self._socket.sendall(command)
        else:
            self._socket.settimeout(self._timeout)
            self._socket.sendall(command)
            self._socket.setblocking(False)
        if self._is_native and self._answers_at_once() and (reply := self._receive()) is not _NOT_READY:
            return reply
        left = self._timeout
        deadline = time.monotonic() + left
        while True:
            ready = await self._readable(left) if aio else self._poll.poll(left * 1000)
            # Even after a timeout: it may be this process that was slow, and not the server.
            if (reply := self._receive()) is not _NOT_READY:
                return reply
            if not ready or (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Redis did not answer within {self._timeout} s.")

    def _answers_at_once(self) -> bool:
        """Look for the reply without sleeping: a server close by answers in less time than waking up takes.

        Where that keeps failing, as for a distant or busy server, it is tried less and less often.
        """
        if self._rest:
            self._rest -= 1
            return False
        poll, until = self._poll.poll, time.perf_counter() + _EAGER_SECONDS
        for _ in _LOOKS:
            if poll(0):
                self._next_rest = 0
                return True
            if time.perf_counter() > until:
                break
            os.sched_yield()  # The server may be waiting for this very core.
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _LONGEST_REST)
        return False

    def _receive(self) -> Any:
        reply = _NOT_READY
        while reply is _NOT_READY:
            try:
                data = self._socket.recv(16384)
            except _NOT_READY:
                break
            if not data:
                raise ConnectionResetError("Redis closed the connection.")
            self._reader.feed(data)
            reply = self._reader.gets()
        return reply

    async def _readable(self, seconds: float) -> bool:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        ready: asyncio.Future[bool] = loop.create_future()

        def wake(result: bool) -> None:
            if not ready.done():
                ready.set_result(result)

        loop.add_reader(descriptor, wake, True)
        timer = loop.call_later(seconds, wake, False)
        try:
            return await ready
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)


class Links:
    """At most `MAX_LINKS` links, each serving one command at a time."""

    def __init__(self, connection: Callable[[], redis.connection.AbstractConnection], timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self._idle: deque[Link] = deque()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failures = 0
        for _ in range(MAX_LINKS):
            self._permits.put(None)

    async def call(self, command: bytes, aio: bool, asking: bool = False) -> Any:
        """Send one command. An error reply is returned, as a ``hiredis.ReplyError``."""
        link, failures = self._take_idle(), self._failures
        try:
            if link is None:
                link = await asyncio.to_thread(self._obtain, failures) if aio else self._obtain(failures)
            if asking:  # How a cluster's node is told that another sent us.
                await link.call(_ASKING, aio)
            reply = await link.call(command, aio)
        except BaseException as error:
            if link:
                link.close()  # Its reply may yet come, and must not answer another request.
            if isinstance(error, Exception) and failures == self._failures:
                self.drop()
            raise
        if failures == self._failures:
            self._idle.append(link)
        else:
            link.close()  # It may lead to a server that is no longer the primary.
        return reply

    def drop(self) -> None:
        """Close the idle links and turn away whoever waits for one: the next call connects afresh."""
        self._failures += 1
        while link := self._take_idle():
            link.close()

    def _take_idle(self) -> Link | None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            if link.is_quiet():
                return link
            link.close()

    def _obtain(self, failures: int) -> Link:
        """Open a link, or wait for one. Those who hold them time out if Redis is away, and that ends the wait."""
        deadline = time.monotonic() + self._timeout + _LONGEST_QUEUE
        while failures == self._failures:
            if time.monotonic() > deadline:
                raise TimeoutError(f"All {MAX_LINKS} connections to Redis stayed busy.")
            try:
                self._permits.get_nowait()
            except queue.Empty:
                if link := self._take_idle():
                    return link
                time.sleep(0.001)
                continue
            try:
                return Link(self._connection(), self._timeout, lambda: self._permits.put(None))
            except BaseException:
                self._permits.put(None)
                raise
        raise ConnectionError("Redis failed while this call waited for a connection.")
