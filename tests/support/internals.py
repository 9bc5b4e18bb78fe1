"""All that the tests know of the package's insides, apart from the unit tests of core/ and stores/.

Each function imports what it needs, so that a change inside the package breaks only the tests that depend on it.
"""

from contextlib import contextmanager
from unittest.mock import patch


def forget_decorated_policies():
    """``@ratelimit`` notes its policy for the whole process, and the tests' sites share one process."""
    from ratelimits.utils.urlconf import decorated

    decorated.clear()


def use_configured_store():
    """Under test the package counts in memory. Count in the store that the settings name, until the next test."""
    from ratelimits import stores
    from ratelimits.conf import get_conf
    from ratelimits.stores.config import shared_store

    stores.use_store(stores.with_failover(shared_store(get_conf()), stores.get_store()))


def use_database_store(alias):
    from ratelimits import stores
    from ratelimits.stores.database import DatabaseStore

    stores.use_store(stores.with_failover(DatabaseStore(alias, 20)))


def use_file_store(path):
    from ratelimits import stores
    from ratelimits.stores.sqlite import LocalStore

    stores.use_store(stores.with_failover(LocalStore(path)))


def instead_of_waiting(monkeypatch, sleep):
    """``wait=`` calls this with the seconds that it would sleep. Background threads still sleep."""
    from ratelimits.engine.waiting import Waiter

    async def _sleep(waiter, milliseconds):
        sleep(milliseconds / 1000)
        waiter._spend(milliseconds)

    monkeypatch.setattr(Waiter, "_sleep", _sleep)


def after_each_store_call(monkeypatch, call):
    """It is called once the store has done its work, and before an async caller gets the answer."""
    import asyncio

    from ratelimits.stores.failover import FailoverStore

    async def run(store, entries, aio, run=FailoverStore.run):
        answer = await run(store, entries, aio)
        if aio:
            call()
            await asyncio.sleep(0)
        return answer

    monkeypatch.setattr(FailoverStore, "run", run)


def worker_state():
    """Which of this process's stores are unavailable, and when it last built its rules."""
    from ratelimits.rules.cache import get_rules
    from ratelimits.stores import all_stores

    return {"down": [bool(store.down_since) for store in all_stores()], "built_at": get_rules().built_at}


def look_for_raw_sql_every_second():
    from ratelimits.rules import cache

    assert cache.REREAD_EVERY + cache.OVERDUE < 60, "The manual promises a minute."
    cache.REREAD_EVERY = 1.0


def save_rules(read_at):
    """Do what a worker does with the rules that it has read at that time."""
    from ratelimits.conf import get_conf
    from ratelimits.rules import loading, saved

    saved.save(loading.load(loading.RuleSet.empty(get_conf(), enabled=True)), [""], read_at)


def saved_amount(policy):
    """The amount of the policy's first limit for a worker that cannot read the database, or None."""
    from ratelimits.conf import get_conf
    from ratelimits.rules import loading, saved

    policies = saved.restore(loading.RuleSet.empty(get_conf(), enabled=True), [""]).policies
    return policies[policy].spec.limits[0].amount if policies else None


@contextmanager
def verdicts_noted_last_first():
    """As may happen among threads. Nothing is recorded until `run_records_job`."""
    from ratelimits.engine import records

    with patch.object(records, "note") as note:
        yield
    for call in reversed(note.call_args_list):
        records.note(*call.args)


def run_records_job():
    from ratelimits.engine import records

    with patch.object(records, "close_old_connections"):  # The test's transaction is open.
        records.flush()


def remember_100_plans():
    from ratelimits.callers import plans

    assert plans._plans.most == 10_000, "The manual promises as many."
    plans._plans.most = 100


def shorten_leases(seconds):
    """Call this from a settings module, before the package is loaded."""
    from ratelimits.core import orders

    orders.LEASE = seconds * 1000


def renew_leases():
    """Do now what the background job does every 20 seconds."""
    from ratelimits.engine import reservations

    with patch.object(reservations, "RENEW_AFTER", 0):
        reservations._renew_leases()


def background_job(name, work):
    from ratelimits.utils.threads import Job

    return Job(name, 0, work)


def store_document(name, text):
    """Put an activity document in the store, as another release would."""
    from ratelimits.stores import get_store

    get_store().store.edit(name, lambda _: text.encode(), 3600)


def as_version_0_2_knew_tokens():
    """In this context a sign-in token is known by its own row, and not by its user."""
    return patch("ratelimits.callers.credentials._sign_in", return_value=None)


def use_store_that_can_fail():
    """Count in memory, with a fallback. Returns a context manager within which the store is unavailable."""
    from ratelimits import stores
    from ratelimits.stores.base import StoreDown

    stores.use_store(store := stores.with_failover(stores.open_memory().store, stores.open_memory()))
    return lambda: patch.object(store.store, "update", side_effect=StoreDown("It is down"))
