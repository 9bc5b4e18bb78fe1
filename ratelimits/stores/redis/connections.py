"""A pool of redis-py connections to one server, shared by threads, greenlets and event loops.

redis-py's own pools and clients serve either threads or one event loop, let newcomers overtake those who wait,
and send a command again after a failure, which would charge twice.
"""

import asyncio
import os
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from functools import partial
from inspect import isbuiltin
from typing import Any

import hiredis
import redis
from redis.exceptions import AskError, ClusterCrossSlotError, NoScriptError, TryAgainError

from ratelimits.stores.base import StoreDown, StoreError

Command = tuple[Any, ...]

MAX_CONNECTIONS = 32
MAX_IDLE_SECONDS = 30  # Less than any NAT or load balancer waits before it forgets a connection.
_STUCK_SECONDS = 2.0  # How long past the timeout the queue for a connection may stand still.
_POLL_SECONDS, _MOST_SKIPS = 0.0001, 255
_POLLS = range(200)  # Ends the polling even on a frozen clock.
_SLOW_YIELD_SECONDS, _POLLS_WITHOUT_YIELD = 0.0005, 250
_yield_core = getattr(os, "sched_yield", lambda: None)  # Windows has none.


class NotRun(StoreError):
    """The server lacks the script, or is a cluster's node that lacks the keys. The ``__cause__`` says which."""


class CrossSlot(NotRun):
    """The command has keys in several hash slots, and the server is sharded."""


def _is_cross_slot(error: Exception) -> bool:
    """redis-py does not recognise this error if a proxy has put "ERR" before it."""
    return isinstance(error, ClusterCrossSlotError) or str(error).startswith("CROSSSLOT")


def _store_error(error: Exception, *, is_sent: bool = True) -> StoreError:
    if isinstance(error, redis.AuthenticationError):
        return StoreDown(f"Redis rejects the user name or password in the settings: {error}")
    may_have_run = is_sent and not isinstance(error, redis.ReadOnlyError | redis.OutOfMemoryError)
    return (StoreError if may_have_run else StoreDown)(str(error) or type(error).__name__)


def _input_check(connection: Any, socket: Any) -> Callable[[], object]:
    """A quicker ``can_read``, where the system's own ``poll`` is at hand: not on Windows, nor under gevent."""
    if not isbuiltin(getattr(select, "poll", None)):
        return partial(connection.can_read, 0)
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return partial(poll.poll, 0)


class Connection:
    """One of a pool's connections, open or closed. It serves one command at a time."""

    def __init__(self, connect: Callable[[], Any], timeout: float, threads: futures.Executor) -> None:
        self._connect, self._timeout, self._threads = connect, timeout, threads
        self._skips = self._next_skips = self._without_yield = 0
        self._used_at = 0.0
        self.redis: Any = None

    def is_usable(self) -> bool:
        """False also if the server hung up, or a NAT may have. Once a command is sent it is too late to ask."""
        if not self.redis or time.monotonic() - self._used_at > MAX_IDLE_SECONDS:
            return False
        try:
            return not (self._has_input() and self.redis.can_read(0))
        except redis.ConnectionError:
            return False

    async def open(self, aio: bool) -> None:
        self.close()
        self.redis = await asyncio.wrap_future(self._threads.submit(self._connect)) if aio else self._connect()
        self._socket = self.redis._sock  # For event loops to watch. redis-py has no public name for it.
        self._has_input = _input_check(self.redis, self._socket)

    def close(self) -> None:
        if self.redis:
            self.redis.disconnect()
            self.redis = None

    async def call(self, command: Command, aio: bool) -> Any:
        self.redis.send_packed_command((hiredis.pack_command(command),), check_health=False)
        self._used_at = time.monotonic()
        deadline, readable = self._used_at + self._timeout, self._poll_for_reply()
        while True:
            if aio and not readable:
                await self._wait_until_readable(deadline - time.monotonic())
            try:
                return self._read_if_arrived() if aio else self.redis.read_response(disconnect_on_error=False)
            except redis.TimeoutError:
                readable = False
                if not aio or time.monotonic() >= deadline:
                    break
        try:
            return self._read_if_arrived()  # It may be this process that was slow, and not the server.
        except redis.TimeoutError:
            raise TimeoutError(f"Redis did not answer within {self._timeout} s.") from None

    def _poll_for_reply(self) -> bool:
        """Look for the reply without sleeping: a server close by answers in less time than waking up takes.

        Where that keeps failing, as for a distant or busy server, it is tried less and less often.
        """
        if self._skips:
            self._skips -= 1
            return False
        until = time.perf_counter() + _POLL_SECONDS
        self._without_yield -= 1
        for _ in _POLLS:
            if self._without_yield < 0:
                _yield_core()  # The server may be waiting for this very core.
                if time.perf_counter() > until + _SLOW_YIELD_SECONDS:  # Another process was, and kept it for its turn.
                    self._without_yield = _POLLS_WITHOUT_YIELD
            if self._has_input():
                self._next_skips = 0
                return True
            if time.perf_counter() > until:
                break
        self._skips, self._next_skips = self._next_skips, min(2 * self._next_skips + 1, _MOST_SKIPS)
        return False

    def _read_if_arrived(self) -> Any:
        """Raises `redis.TimeoutError` unless the whole reply is there. The part that is there is kept."""
        self._socket.settimeout(0.001)
        try:
            return self.redis.read_response(disconnect_on_error=False)
        finally:
            self._socket.settimeout(self._timeout)

    async def _wait_until_readable(self, seconds: float) -> None:
        loop, descriptor, woken = asyncio.get_running_loop(), self._socket.fileno(), asyncio.Event()
        try:
            loop.add_reader(descriptor, woken.set)
        except NotImplementedError:  # The default event loop of Windows.
            await loop.run_in_executor(self._threads, self.redis.can_read, max(seconds, 0))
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
        self._failures = self._handed_over = 0

    async def call(self, command: Command, aio: bool, *, asking: bool = False) -> Any:
        """Send one command, once. ``asking`` tells a cluster's node that another node sent us."""
        failures, is_sent = self._failures, False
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
            if _is_cross_slot(error):
                raise CrossSlot(str(error)) from error
            if failures == self._failures:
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
                if handed_over == self._handed_over and not turn.done():
                    raise StoreError(f"All {MAX_CONNECTIONS} connections to Redis stayed busy.")
        except BaseException:
            if not turn.cancel():
                self._release(turn.result())
            raise
        return turn.result()

    def _release(self, connection: Connection) -> None:
        with self._lock:
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    self._handed_over += 1
                    turn.set_result(connection)
                    return
            if connection.redis:
                self._idle.append(connection)
            else:
                self._idle.appendleft(connection)
