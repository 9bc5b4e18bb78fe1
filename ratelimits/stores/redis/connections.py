"""A pool of redis-py connections to one server, shared by threads, greenlets and event loops.

redis-py's own pools and clients serve either threads or one event loop, let newcomers overtake those who wait,
and send a command again after a failure, which would charge twice.
"""

import asyncio
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from inspect import isbuiltin
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser
from redis.exceptions import AskError, ClusterCrossSlotError, NoScriptError, TryAgainError

from ratelimits.stores.base import StoreDown, StoreError

Command = tuple[Any, ...]

MAX_CONNECTIONS = 32
MAX_IDLE_SECONDS = 30  # Less than any NAT or load balancer waits before it forgets a connection.
_STUCK_SECONDS = 2.0  # How long past the timeout the queue for a connection may stand still.
_BUSY_SECONDS = 0.002  # A connection is busy if its commands come closer together than this.
_NEAR_SECONDS = 0.0004  # A server is near if it last answered within this.
_POLL_SECONDS = 0.0001
_INCOMPLETE = False  # This is how hiredis says that a reply has not all arrived.
_MOST_POLLS = 200  # This ends the polling even on a frozen clock.


class NotRun(StoreError):
    """The server lacks the script, or is a cluster's node that lacks the keys. The ``__cause__`` says which."""


class CrossSlot(NotRun):
    """The command has keys in several hash slots, and the server is sharded."""


def _store_error(error: Exception, *, is_sent: bool = True) -> StoreError:
    if isinstance(error, redis.AuthenticationError):
        return StoreDown(f"Redis rejects the user name or password in the settings: {error}")
    may_have_run = is_sent and not isinstance(error, redis.ReadOnlyError | redis.OutOfMemoryError)
    return (StoreError if may_have_run else StoreDown)(str(error) or type(error).__name__)


class Connection:
    """One of a pool's connections, open or closed. It serves one command at a time."""

    def __init__(self, connect: Callable[[], Any], timeout: float, threads: futures.Executor) -> None:
        self._connect = connect
        self._timeout = timeout
        self._threads = threads
        self._used_at = 0.0
        self._is_near = True
        self.redis: Any = None

    def is_usable(self) -> bool:
        """False also if the server hung up, or a NAT may have. Once a command is sent it is too late to ask."""
        if not self.redis or time.monotonic() - self._used_at > MAX_IDLE_SECONDS:
            return False
        if self._poller and not self._poller.poll(0):
            return True  # Nothing has arrived, and this is the quickest way to tell.
        try:
            return not self.redis.can_read(0)
        except redis.ConnectionError:
            return False

    async def open(self, aio: bool) -> None:
        self.close()
        self.redis = await asyncio.wrap_future(self._threads.submit(self._connect)) if aio else self._connect()
        self._socket = self.redis._sock  # redis-py has no public name for it.
        self._buffer: Any = bytearray(65_536)  # hiredis takes one, though its stubs say otherwise.
        self._replies = hiredis.Reader(replyError=DefaultParser.parse_error)
        self._poller = None
        if isbuiltin(getattr(select, "poll", None)):  # Windows has no `poll`, and gevent's always sleeps.
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)

    def close(self) -> None:
        if self.redis:
            self.redis.disconnect()
            self.redis = None

    async def call(self, command: Command, aio: bool) -> Any:
        self._socket.sendall(hiredis.pack_command(command))
        sent_at = time.monotonic()
        is_busy = sent_at - self._used_at < _BUSY_SECONDS
        self._used_at = sent_at
        # Sleeping costs more on an event loop, so there polling pays on a quieter connection too.
        is_readable = self._is_near and (is_busy or aio) and self._poll_for_reply()
        reply: Any = _INCOMPLETE
        if not aio:
            reply = self._read_reply()
        elif is_readable:
            reply = self._read_if_arrived()
        deadline = sent_at + self._timeout
        while reply is _INCOMPLETE and aio and time.monotonic() < deadline:
            await self._wait_until_readable(deadline - time.monotonic())
            reply = self._read_if_arrived()
        if reply is _INCOMPLETE:
            reply = self._read_if_arrived()  # It may be this process that was slow, and not the server.
        if reply is _INCOMPLETE:
            raise TimeoutError(f"Redis did not answer within {self._timeout} s.")
        return reply

    def _poll_for_reply(self) -> bool:
        """Look for the reply without sleeping: a server that is near answers in less time than waking up takes."""
        if self._poller:
            for _ in range(_MOST_POLLS):
                if self._poller.poll(0):
                    return True
                if time.monotonic() - self._used_at > _POLL_SECONDS:
                    break
        return False

    def _read_reply(self) -> Any:
        """A quicker ``read_response``. If the socket times out, the part of the reply that has arrived is kept."""
        reply: Any = _INCOMPLETE
        while reply is _INCOMPLETE:
            try:
                length = self._socket.recv_into(self._buffer)
            except TimeoutError:
                return _INCOMPLETE
            if not length:
                raise redis.ConnectionError("Connection closed by server.")
            self._replies.feed(self._buffer, 0, length)
            reply = self._replies.gets()
        self._is_near = time.monotonic() - self._used_at < _NEAR_SECONDS
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _read_if_arrived(self) -> Any:
        self._socket.settimeout(0.001)
        try:
            return self._read_reply()
        finally:
            self._socket.settimeout(self._timeout)

    async def _wait_until_readable(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        descriptor = self._socket.fileno()
        woken = asyncio.Event()
        try:
            loop.add_reader(descriptor, woken.set)
        except NotImplementedError:  # The default event loop of Windows.
            await loop.run_in_executor(self._threads, select.select, [descriptor], [], [], max(seconds, 0))
            return
        timer = loop.call_later(seconds, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)


class Pool:
    """Connections to one server. When all are busy, they go to those who wait in the order that they came."""

    def __init__(self, new_connection: Callable[[], Any], timeout: float) -> None:
        def connect() -> Any:
            connection = new_connection()
            connection.connect()
            return connection

        self._connect = connect
        # Not the event loop's default executor, which the site's own work may fill.
        threads = futures.ThreadPoolExecutor(MAX_CONNECTIONS, "ratelimits-redis")
        self._idle = deque(Connection(connect, timeout, threads) for _ in range(MAX_CONNECTIONS))  # Open ones last.
        self._waiting: deque[futures.Future[Connection]] = deque()
        self._lock = threading.RLock()  # The garbage collector may end a call at any point of another.
        self._patience = timeout + _STUCK_SECONDS
        self._failures = 0
        self._handed_over = 0  # How many connections have gone to those who wait.

    async def call(self, command: Command, aio: bool, *, asking: bool = False) -> Any:
        """Send one command, once. ``asking`` tells a cluster's node that another node sent us."""
        failures = self._failures
        is_sent = False
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        connection = connection or await self._wait_for_turn(aio)
        try:
            if failures != self._failures:
                raise ConnectionError("Redis failed while this call waited for a connection.")
            if not connection.is_usable():
                await connection.open(aio)
            if asking:
                await connection.call(("ASKING",), aio)
            is_sent = True
            return await connection.call(command, aio)
        except (NoScriptError, AskError, TryAgainError) as error:
            raise NotRun(f"{type(error).__name__}: {error}") from error
        except Exception as error:  # The site's credential provider or connection class may raise anything.
            # redis-py does not recognise this error if a proxy has put "ERR" before it.
            if isinstance(error, ClusterCrossSlotError) or str(error).startswith("CROSSSLOT"):
                raise CrossSlot(str(error)) from error
            if failures == self._failures:  # No other call has reported this failure yet.
                self._fail()
            raise _store_error(error, is_sent=is_sent) from error
        except BaseException:
            connection.close()  # The call was cancelled. Its reply may yet come, and must not answer another.
            raise
        finally:
            if failures != self._failures:
                connection.close()
            self._release(connection)

    def info(self) -> dict[str, str]:
        """The server's INFO, or nothing if it is forbidden. A new connection asks, so the password is tried too."""
        try:
            with ExitStack() as cleanup:
                connection = self._connect()
                cleanup.callback(connection.disconnect)
                connection.send_command("INFO")
                with suppress(redis.ResponseError):
                    return dict(re.findall(r"(\w+):(.*)\r", connection.read_response().decode(errors="replace")))
        except Exception as error:
            raise _store_error(error) from error
        return {}

    def _fail(self) -> None:
        """Have all connections closed, and those who wait turned away. Sentinel may know of a new primary."""
        with self._lock:
            self._failures += 1
            for connection in tuple(self._idle):
                connection.close()

    async def _wait_for_turn(self, aio: bool) -> Connection:
        """Wait for as long as the queue moves. It stands still if sync code blocks the holders' event loop."""
        turn: futures.Future[Connection] = futures.Future()
        with self._lock:
            if self._idle:
                return self._idle.pop()
            self._waiting.append(turn)
        try:
            while not turn.done():
                handed_over = self._handed_over
                if aio:
                    await asyncio.wait([asyncio.wrap_future(turn)], timeout=self._patience)
                else:
                    futures.wait([turn], self._patience)
                has_stood_still = handed_over == self._handed_over
                if has_stood_still and not turn.done():
                    raise StoreError(f"All {MAX_CONNECTIONS} connections to Redis stayed busy.")
        except BaseException:
            if not turn.cancel():
                self._release(turn.result())
            raise
        return turn.result()

    def _release(self, connection: Connection) -> None:
        with self._lock:
            while self._waiting:
                turn = self._waiting.popleft()
                if turn.set_running_or_notify_cancel():  # False if its caller has given up.
                    self._handed_over += 1
                    turn.set_result(connection)
                    return
            if connection.redis:
                self._idle.append(connection)
            else:
                self._idle.appendleft(connection)
