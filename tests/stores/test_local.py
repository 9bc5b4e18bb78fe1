"""The local store's file: private, self-repairing and of bounded size."""

import os
import sqlite3
import stat
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import permutations
from multiprocessing import Pipe, get_context
from pathlib import Path

import pytest
from django.db.utils import ConnectionHandler

from ratelimits.conf import Conf
from ratelimits.stores import config
from ratelimits.stores.base import StoreDown, StoreError
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import temp_path
from ratelimits.utils.aio import run_sync
from tests.servers import AS_ROOT, wait_until
from tests.support.stores import charge, order

SITE, STRANGER, COLLEAGUE, GROUP = 60_001, 60_002, 60_003, 60_004
# Some of these tests fork while other threads run, as a site's server may, to see that the store survives it.
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
needs_root = pytest.mark.skipif(not AS_ROOT, reason="Only root can act as other users.")


@contextmanager
def as_user(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture
def temp(monkeypatch):
    """A temp folder that all users share."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o1777)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


def test_the_files_are_private_whatever_the_umask(temp):
    umask = os.umask(0)
    try:
        charge(store := LocalStore(temp_path("database")), "key")
    finally:
        os.umask(umask)
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in temp.rglob("*")) == [0o600, 0o600, 0o600, 0o700]
    assert store.path != temp_path("another database")


@pytest.mark.parametrize("planted", ["folder", "file", "log"])
def test_a_link_in_our_place_is_not_followed(temp, planted):
    path, target = temp_path("database") if planted == "folder" else temp / "counts", temp / "target"
    target.mkdir() if planted == "folder" else target.touch()
    if planted == "log":
        path.touch()
    {"folder": path.parent, "file": path, "log": temp / "counts-wal"}[planted].symlink_to(target)
    with pytest.raises(StoreError, match="of this user's"):
        charge(LocalStore(path), "key")
    assert not (list(target.iterdir()) if planted == "folder" else target.read_bytes())


@needs_root
@pytest.mark.parametrize("user", [SITE, 0])
def test_what_a_stranger_made_in_a_shared_folder_is_not_used(temp, user):
    with as_user(STRANGER):
        (temp / f"django-ratelimits-{user}").mkdir(0o777)
        (temp / "counts").touch()
        (temp / "counts").chmod(0o666)
    with as_user(user):
        for path in (temp_path("database"), temp / "counts"):
            with pytest.raises(StoreError, match="of this user's"):
                charge(LocalStore(path), "key")


@needs_root
def test_a_command_run_as_root_does_not_shut_the_site_out(temp):
    with as_user(SITE):
        (temp / "site").mkdir()
    path = temp / "site/var/counts"
    assert charge(LocalStore(path), "key").left == 99
    with as_user(SITE):
        assert charge(LocalStore(path), "key").left == 98
    assert charge(LocalStore(path), "key").left == 97


@pytest.fixture
def store_for(monkeypatch):
    """The local store of a site whose SQLite database has that name."""

    def open_it(name):
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": name}
        monkeypatch.setattr(config, "connections", ConnectionHandler({"default": database}))
        return config.local_store(Conf())

    return open_it


def make_database(temp, mode, owner=SITE):
    """In a folder that is open to those who may write it."""
    (folder := temp / "site").mkdir()
    (path := folder / "db").touch()
    for each, bits in {path: mode, folder: mode | 0o111}.items():
        os.chown(each, owner, GROUP)
        each.chmod(bits)
    return path


@pytest.mark.parametrize("name", ["my db", "link", "file:my%20db?mode=rwc", "file://{}/my%20db"])
def test_the_file_lies_beside_the_database(tmp_path, monkeypatch, store_for, name):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("my db")
    charge(store_for(name.format(tmp_path)), "key")
    assert charge(LocalStore(tmp_path / "my db-ratelimits"), "key").left == 98


@pytest.mark.parametrize("name", [":memory:", "file::memory:?cache=shared", "file:a?mode=memory", "file:"])
def test_a_database_in_memory_has_its_counts_there(store_for, name):
    assert store_for(name).description == "memory"


@needs_root
def test_beside_a_database_that_another_user_owns_root_makes_the_file_that_users(temp, store_for):
    database = make_database(temp, 0o644)
    assert charge(roots := store_for(database), "key").left == 99
    with as_user(SITE):
        assert charge(store_for(database), "key").left == 98
    assert charge(roots, "key").left == 97
    assert stat.S_IMODE(roots.path.stat().st_mode) == 0o600


@needs_root
@pytest.mark.parametrize("users", list(permutations([SITE, COLLEAGUE, 0])))
def test_all_who_share_the_database_through_a_group_share_the_counts(temp, store_for, users):
    database = make_database(temp, 0o664)
    with ExitStack() as stack:  # Each keeps the file open, as a worker does.
        assert [stack.enter_context(charging_as(user, store_for(database))) for user in users] == [99, 98, 97]
        assert {stat.S_IMODE(path.stat().st_mode) for path in database.parent.glob("db-*")} == {0o660}


@contextmanager
def charging_as(user, store):
    """In a process of its own, since SQLite shares open files within one. Yields what is left."""
    ours, theirs = Pipe()

    def work():
        os.setgroups([GROUP])
        os.setgid(user)
        os.setuid(user)
        try:
            theirs.send(charge(store, "key").left)
        except StoreError as error:
            theirs.send(str(error))
        theirs.recv()

    (process := get_context("fork").Process(target=work)).start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


@needs_root
def test_a_database_in_a_read_only_folder_has_its_counts_in_the_temp_folder(temp, store_for):
    database = make_database(temp, 0o644, owner=STRANGER)
    with as_user(SITE):
        assert [charge(store_for(database), "key").left for _ in range(2)] == [99, 98]
    assert list(database.parent.iterdir()) == [database]


def test_it_needs_no_call_that_windows_lacks(temp, monkeypatch, store_for):
    for name in ("geteuid", "chown", "lchown", "fchown"):
        monkeypatch.delattr(os, name)
    for store in (store_for(temp / "db"), LocalStore(temp_path("database")), LocalStore(temp / "new/counts")):
        assert [charge(store, "key").left for _ in range(2)] == [99, 98]


def test_a_read_only_file_is_an_error_until_it_is_fixed(tmp_path):
    (path := tmp_path / "counts").touch(0o400)
    store = LocalStore(path)
    with pytest.raises(StoreDown, match="read-only"):
        charge(store, "key")
    path.chmod(0o600)
    assert charge(store, "key").left == 99


def test_a_call_that_finds_the_file_busy_was_not_carried_out(tmp_path, monkeypatch):
    monkeypatch.setattr("ratelimits.stores.sqlite._BUSY_SECONDS", 0.05)
    store = LocalStore(tmp_path / "counts")
    charge(store, "key")
    other = sqlite3.connect(store.path)
    other.execute("BEGIN IMMEDIATE")
    with pytest.raises(StoreDown, match="locked"):
        charge(store, "key")
    other.close()
    assert charge(store, "key").left == 98


def test_a_corrupt_file_is_replaced(tmp_path):
    (path := tmp_path / "counts").write_bytes(b"junk" * 5000)
    store = LocalStore(path)
    with pytest.raises(StoreError, match="not a database"):
        charge(store, "key")
    assert charge(store, "key").left == 99


@pytest.mark.parametrize("pattern", ["counts*", "counts", "counts-wal", "counts-shm"])
def test_a_deleted_file_is_made_again_and_reported(tmp_path, caplog, pattern):
    store = LocalStore(tmp_path / "counts")
    charge(store, "key")
    for path in tmp_path.glob(pattern):
        path.unlink()
    wait_until(lambda: charge(store, "other") and "deleted or replaced" in caplog.text)
    assert [charge(each, "key").left for each in (store, LocalStore(store.path), store)] == [99, 98, 97]


@pytest.mark.parametrize("change", ["value = x'01'", "value = zeroblob(46)", "value = 'text'", "sweep_at = 'text'"])
def test_garbage_in_a_row_reads_as_an_empty_budget(tmp_path, change):
    charge(store := LocalStore(tmp_path / "counts"), "key")
    with closing(sqlite3.connect(store.path, isolation_level=None)) as connection:
        connection.execute(f"UPDATE counts_rl1 SET {change}")
    assert [charge(store, "key").left for _ in range(2)] == [99, 98]


def test_new_callers_take_the_place_of_expired_ones(tmp_path):
    store, pages = LocalStore(tmp_path / "counts"), []
    for hour in range(1, 6):
        for caller in range(1000):
            run_sync(store.run([(f"{hour}{{{caller}}}", order("5/min"))], False, hour * 3_600_000))
        with closing(sqlite3.connect(store.path)) as connection:
            pages += connection.execute("PRAGMA page_count").fetchone()
    assert pages[-1] < pages[0] * 1.5


@pytest.mark.parametrize(
    "other",
    [{"USER": "blog"}, *({"OPTIONS": {name: "blog"}} for name in ("service", "options", "assume_role"))],
    ids=str,
)
def test_sites_that_reach_other_tables_under_one_database_name_share_no_file(temp, monkeypatch, other):
    def charge_in(settings):
        database = {"ENGINE": "django.db.backends.postgresql", **settings}
        monkeypatch.setattr(config, "connections", ConnectionHandler({"default": database}))
        return charge(config.local_store(Conf()), "key").left

    assert [charge_in(settings) for settings in ({}, other, other | {"PASSWORD": "new"})] == [99, 99, 98]


def test_a_process_that_is_forked_during_another_threads_write_can_count(tmp_path):
    path, writing = tmp_path / "counts", threading.Event()

    def slow(old):
        writing.set()
        time.sleep(0.2)
        return b"document"

    (writer := threading.Thread(target=LocalStore(path).edit, args=("name", slow, 60))).start()
    writing.wait()
    (child := get_context("fork").Process(target=lambda: charge(LocalStore(path), "key"))).start()
    writer.join()
    child.join()
    assert charge(LocalStore(path), "key").left == 98
