"""The local store's file: private, self-mending and of bounded size."""

import os
import sqlite3
import stat
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from ratelimits.stores.base import StoreError
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import default_path
from ratelimits.utils.aio import run_sync
from tests.servers import AS_ROOT, wait_until
from tests.stores.kit import charge, order

SITE, STRANGER = 60_001, 60_002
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
        charge(store := LocalStore(default_path("database")), "key")
    finally:
        os.umask(umask)
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in temp.rglob("*")) == [0o600, 0o600, 0o600, 0o700]
    assert store.path != default_path("another database")


@pytest.mark.parametrize("planted", ["folder", "file", "log"])
def test_a_link_in_our_place_is_not_followed(temp, planted):
    path, target = default_path("database") if planted == "folder" else temp / "counts", temp / "target"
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
        for path in (default_path("database"), temp / "counts"):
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


@needs_root
def test_root_is_told_that_the_default_file_is_not_the_sites(temp, caplog):
    with as_user(SITE):
        charge(LocalStore(theirs := default_path("database")), "key")
    assert not caplog.text
    assert default_path("database") != theirs
    assert str(theirs) in caplog.text


def test_a_read_only_file_is_an_error_until_it_is_mended(tmp_path):
    (path := tmp_path / "counts").touch(0o400)
    store = LocalStore(path)
    with pytest.raises(StoreError, match="read-only"):
        charge(store, "key")
    path.chmod(0o600)
    assert charge(store, "key").left == 99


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
