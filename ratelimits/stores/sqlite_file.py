"""The local store's file: where it is, and that only the site's users can read or plant it."""

import os
import stat
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path


def _user() -> int | None:
    """None on Windows, where owners and mode bits say nothing and the temp folder is the user's own."""
    return os.geteuid() if hasattr(os, "geteuid") else None


def _temp_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"django-ratelimits-{_user() or 0}"


def temp_path(database: str, suffix: str = "") -> Path:
    """One file for each OS user and database."""
    return _temp_folder() / f"{sha256(database.encode(errors='replace')).hexdigest()[:16]}{suffix}.sqlite3"


def parts(path: Path) -> list[Path]:
    """SQLite's log, the log's index and the file. The file is deleted last, since then others start a new one."""
    return [Path(f"{path}{suffix}") for suffix in ("-wal", "-shm", "")]


def inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        owner = _owner_for_root(folder.parent)
        if owner:
            os.chown(folder, owner, -1, follow_symlinks=False)


def _owner_for_root(folder: Path) -> int | None:
    """Root may work in a folder of a site's user, to run a command for that site."""
    found = folder.stat()
    return found.st_uid if _user() == 0 and not found.st_mode & stat.S_IWOTH else None


def prepare(path: Path, database: Path | None = None) -> None:
    """Make sure that the file exists, and is open to those who may write the database, or else to us alone."""
    if path.parent == _temp_folder() and _user() is not None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        folder = path.parent.lstat()
        if not stat.S_ISDIR(folder.st_mode) or folder.st_uid != _user():
            raise PermissionError(f"{path.parent} is not a folder of this user's. Remove it, or set LOCAL_PATH.")
        path.parent.chmod(0o700)
    _make_folder(path.parent)
    for leftover in parts(path)[:-1]:
        if leftover.exists() and not path.exists():  # A deleted file's log would be taken for the new one's.
            leftover.unlink(missing_ok=True)
    database_stat = database.stat() if database and database.exists() else None
    owner = (database_stat and database_stat.st_uid) or _owner_for_root(path.parent)
    # Only a new file is opened here: closing any descriptor would drop this process's SQLite locks on it.
    with suppress(FileExistsError), open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
        if owner and _user() == 0:  # Root's own file would shut the site out.
            os.fchown(new.fileno(), owner, -1)
    if _user() is not None:
        for part in parts(path):
            with suppress(FileNotFoundError):
                _secure(part, owner, database_stat)


def _secure(path: Path, owner: int | None, database: os.stat_result | None) -> None:
    """Refuse a file that a stranger may have planted, and give any other the database's group and writers."""
    found = path.lstat()
    writers = database.st_mode & (stat.S_IWGRP | stat.S_IWOTH) if database else 0
    group = database.st_gid if database and writers else found.st_gid
    is_folder_public = path.parent.stat().st_mode & stat.S_IWOTH
    is_from_a_writer = writers and (found.st_gid == group or not is_folder_public)
    is_trusted = found.st_uid in (_user(), owner) or is_from_a_writer
    if not stat.S_ISREG(found.st_mode) or not is_trusted:
        raise PermissionError(f"{path} is not a plain file of this user's.")
    if not found.st_mode & stat.S_IWUSR:  # SQLite would give its log that mode too, for good.
        raise PermissionError(f"{path} is read-only.")
    readers = writers << 1
    mode = 0o600 | writers | readers
    with suppress(PermissionError):  # Only the file's owner may do this, and only as a member of that group.
        if found.st_gid != group:
            os.chown(path, -1, group, follow_symlinks=False)
        if stat.S_IMODE(found.st_mode) != mode:
            path.chmod(mode)
