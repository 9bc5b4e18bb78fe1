"""Writing the sign-in log.

A failure is written at once, whatever its name, so that a real name takes as long as an invented one. Repeats of
anything else are counted in memory, and a background job writes them.
"""

import asyncio
import re
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import NamedTuple

from django.db import Error, connections, transaction
from django.http import HttpRequest
from django.utils import timezone

from ratelimits.callers import client_address
from ratelimits.conf import get_conf
from ratelimits.core.addresses import NO_ADDRESS
from ratelimits.engine.activity_documents import HOUR
from ratelimits.http.state import RequestState, state_of
from ratelimits.lockout import saving
from ratelimits.lockout.counters import Row, Target, counters_table, on_conflict, site_connection
from ratelimits.models import SignInEvent
from ratelimits.rules.matching import NO_MATCH
from ratelimits.utils import hooks, tenants
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import now_ms
from ratelimits.utils.hashing import row_id
from ratelimits.utils.log import report
from ratelimits.utils.sqlite_writes import after_other_transactions
from ratelimits.utils.threads import Job, after_fork

Outcome = SignInEvent.Outcome
# How many sources one process tells apart in an hour, for each outcome.
MOST_FOR_ACCOUNT = 50
MOST_FOR_UNKNOWN_NAMES = 1000
MOST_UNKNOWN_ROWS = 100_000
_UNPRINTABLE = re.compile(r"[\0-\x1f\x7f-\x9f\ud800-\U0010ffff]")
_TABLE = SignInEvent._meta.db_table
# The ORM has no upsert that adds to the old row.
_ADD = f"""
    INSERT INTO {_TABLE} (id, tenant, user_pk, outcome, address, network, user_agent, route, count, first_at, last_at)
    VALUES (%(id)s, %(tenant)s, %(user_pk)s, %(outcome)s, %(address)s, %(network)s, %(user_agent)s, %(route)s,
        %(count)s, %(first_at)s, %(last_at)s) {{}}
    count = {_TABLE}.count + %(count)s,
    last_at = CASE WHEN {_TABLE}.last_at > %(last_at)s THEN {_TABLE}.last_at ELSE %(last_at)s END
"""

# Each is given every event's outcome, even if no log is kept. Optional integrations add to this.
observers: list[Callable[[str], None]] = []


class Source(NamedTuple):
    address: str = ""
    network: str = ""
    user_agent: str = ""
    route: str = ""


@dataclass
class _Event:
    id: int
    schema: str
    tenant: str
    user_pk: str
    outcome: str
    address: str
    network: str
    user_agent: str
    route: str
    first_at: datetime
    last_at: datetime
    count: int = 1


_lock = threading.Lock()
_sources = BoundedDict[Hashable, set[int]]()  # Hashes of those that each group has had.
_repeats: dict[int, _Event] = {}
_schemas: set[str] = set()  # Those in which this process has logged.


def add(outcome: str, target: Target | Row, request: HttpRequest | None, state: RequestState | None = None) -> None:
    for observe in observers:
        observe(outcome)
    schema = tenants.current_schema()
    _schemas.add(schema)
    job.ask()
    if not get_conf().sign_in_log_days:
        return
    hour = now_ms() // HOUR
    tenant = tenants.tenant_suffix()
    account = target.user_pk or target.account
    source = _source_of(request)
    # A network's addresses share a row, which keeps the first of them.
    shared, is_repeat = _admit((account, outcome, hour), source._replace(address=""), MOST_FOR_ACCOUNT)
    if not target.user_pk:  # All such names share their network's row.
        shared, _ = _admit((tenant, outcome, hour), Source(network=shared.network), MOST_FOR_UNKNOWN_NAMES)
    if shared.network != source.network:  # There were too many.
        source = Source()
    event_id = row_id(f"{schema} {target.user_pk} {outcome} {hour} {shared}")
    now = timezone.now()
    event = _Event(event_id, schema, tenant, target.user_pk, str(outcome), *source, now, now)
    # A test has no job, and may look at the table at once.
    may_wait = outcome == Outcome.SUCCEEDED or (outcome == Outcome.REFUSED and not hooks.under_test)
    if is_repeat and may_wait:
        _keep(event)
    elif outcome == Outcome.UNLOCKED:  # An unlock is a part of the site's transaction.
        _write(event)
    else:
        saving.save(state, _write, event)


def _source_of(request: HttpRequest | None) -> Source:
    if request is None:
        return Source()
    user_agent = str(request.META.get("HTTP_USER_AGENT", ""))[:255]
    match = state_of(request).match
    # Not the path, which may hold a secret. Middleware signs users in before the URL is resolved.
    route = "" if match is NO_MATCH else match.route
    address = client_address(request)
    network = "" if address is NO_ADDRESS else address.caller
    return Source(address.text, network, _UNPRINTABLE.sub("?", user_agent), route[:255])


def _admit(group: Hashable, source: Source, most: int) -> tuple[Source, bool]:
    """The source, or an empty one if the group has had too many, and whether the group has had that before."""
    seen = _sources.get(group, set())
    _sources[group] = seen
    if len(seen) >= most and hash(source) not in seen:
        source = Source()
    is_repeat = hash(source) in seen
    seen.add(hash(source))
    return source, is_repeat


def _keep(event: _Event) -> None:
    with _lock:
        kept = _repeats.setdefault(event.id, event)
        if kept is not event:
            kept.count += 1
            kept.last_at = event.last_at


def _change(schema: str, change: Callable[[], object]) -> None:
    """If a change of the log fails, nothing else does."""
    connection = site_connection()
    if hooks.is_beside_test(connection):
        return
    savepoint = transaction.atomic(connection.alias) if connection.in_atomic_block else nullcontext()
    try:
        with (
            hooks.own_queries(connection.alias, optional=True),
            counters_table(),
            after_other_transactions(connection),
            tenants.use_schema(schema),
            savepoint,
        ):
            change()
    except Error as error:
        report("The sign-in log cannot be written: %s. Has `migrate` run?", type(error).__name__)


def _write(event: _Event) -> None:
    _change(event.schema, partial(_upsert, event))
    if hooks.under_test:
        _delete_old(event.schema, now_ms() // HOUR)


def _upsert(event: _Event) -> None:
    connection = site_connection()
    values = vars(event).copy()
    for name in ("first_at", "last_at"):
        values[name] = connection.ops.adapt_datetimefield_value(values[name])
    with connection.cursor() as cursor:
        cursor.execute(_ADD.format(on_conflict(connection, "id")), values)


def flush() -> None:
    with _lock:
        events = list(_repeats.values())
        _repeats.clear()
    for event in events:
        saving.save(None, _write, event)


def flush_before_reading() -> None:
    try:
        asyncio.get_running_loop()  # A query set may be built where no query may run.
    except RuntimeError:
        flush()


def oldest_kept() -> datetime:
    return timezone.now() - timedelta(days=get_conf().sign_in_log_days)


@lru_cache(maxsize=10_000)
def _delete_old(schema: str, hour: int) -> None:
    """The cache makes this happen once an hour."""
    _change(schema, _trim)


def _trim() -> None:
    SignInEvent.objects.filter(last_at__lte=oldest_kept()).delete()
    unknown = SignInEvent.objects.filter(user_pk="")
    for first_too_many in unknown[MOST_UNKNOWN_ROWS : MOST_UNKNOWN_ROWS + 1]:
        unknown.filter(last_at__lte=first_too_many.last_at).delete()


def delete_for(user_pk: str) -> None:
    """As a part of the site's transaction."""
    with _lock:
        for event in list(_repeats.values()):
            if event.user_pk == user_pk:
                del _repeats[event.id]
    schemas = {tenants.current_schema()}
    if tenants.django_tenants() and not tenants.tenant_suffix():  # A shared user may have signed in to any tenant.
        schemas = {schema for schema in ("", *tenants.all_tenants()) if tenants.has_table(schema, SignInEvent)}
    for schema in schemas:
        _change(schema, SignInEvent.objects.filter(user_pk=user_pk).delete)


def _flush_and_trim() -> None:
    flush()
    for schema in _schemas.copy():
        saving.save(None, _delete_old, schema, now_ms() // HOUR)
    connections.close_all()


def discard() -> None:
    _sources.clear()
    _repeats.clear()
    _delete_old.cache_clear()


job = Job("sign-in log", 2.0, _flush_and_trim)
after_fork(discard)
job.at_exit(flush)
