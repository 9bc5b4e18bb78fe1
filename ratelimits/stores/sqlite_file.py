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
    """The file comes last: while it exists, nobody starts a new one."""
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
        if owner := _owner_for_root(folder.parent):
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
    like = database.stat() if database and database.exists() else None
    owner = (like and like.st_uid) or _owner_for_root(path.parent)
    # Only a new file is opened here: closing any descriptor would drop this process's SQLite locks on it.
    with suppress(FileExistsError), open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
        if owner and _user() == 0:  # Root's own file would shut the site out.
            os.fchown(new.fileno(), owner, -1)
    for part in parts(path) if _user() is not None else ():
        with suppress(FileNotFoundError):
            _check(part, owner, like)


def _check(path: Path, owner: int | None, like: os.stat_result | None) -> None:
    found = path.lstat()
    writers = like.st_mode & 0o022 if like else 0  # Besides its owner.
    in_group = like and writers and (found.st_gid == like.st_gid or not path.parent.stat().st_mode & stat.S_IWOTH)
    if not stat.S_ISREG(found.st_mode) or not (found.st_uid in (_user(), owner) or in_group):
        raise PermissionError(f"{path} is not a plain file of this user's.")
    if not found.st_mode & stat.S_IWUSR:  # SQLite would give its log that mode too, for good.
        raise PermissionError(f"{path} is read-only.")
    with suppress(PermissionError):  # It is for the file's owner to do, who may not be in that group.
        if like and writers and found.st_gid != like.st_gid:
            os.chown(path, -1, like.st_gid, follow_symlinks=False)
        if stat.S_IMODE(found.st_mode) != (mode := 0o600 | writers | writers << 1):
            path.chmod(mode)
