"""The local store's file: where it is, and that no other user can read or plant it."""

import os
import stat
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from ratelimits.utils.log import logger

_FOLDER = "django-ratelimits-"


def _temp_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"{_FOLDER}{os.geteuid()}"


def default_path(database: str) -> Path:
    """One file for each OS user and database."""
    path = _temp_folder() / f"{sha256(database.encode(errors='replace')).hexdigest()[:16]}.sqlite3"
    if os.geteuid() == 0:  # Anyone could have made such a file, so root must not simply use it.
        for other in set(path.parent.parent.glob(f"{_FOLDER}*/{path.name}")) - {path}:
            logger.warning(
                "Root's local counts are not those in %r. To see or reset these, run the command as their owner.",
                str(other),
            )
    return path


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
        _hand_over(folder)


def _owner_for_root(folder: Path) -> int | None:
    """Root may work in a folder of a site's user, to run a command for that site."""
    found = folder.stat()
    return found.st_uid if os.geteuid() == 0 and not found.st_mode & stat.S_IWOTH else None


def _hand_over(path: Path) -> None:
    """What root made in a site's folder would otherwise shut the site out."""
    if owner := _owner_for_root(path.parent):
        os.lchown(path, owner, -1)


def prepare(path: Path) -> None:
    """Make sure that the file exists and is ours alone."""
    if path.parent == _temp_folder():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        folder = path.parent.lstat()
        if not stat.S_ISDIR(folder.st_mode) or folder.st_uid != os.geteuid():
            raise PermissionError(f"{path.parent} is not a folder of this user's. Remove it, or set LOCAL_PATH.")
        path.parent.chmod(0o700)
    _make_folder(path.parent)
    for leftover in parts(path)[:-1]:
        if leftover.exists() and not path.exists():  # A deleted file's log would be taken for the new one's.
            leftover.unlink(missing_ok=True)
    # Only a new file is opened here: closing any descriptor would drop this process's SQLite locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        _hand_over(path)
    for part in parts(path):
        with suppress(FileNotFoundError):
            _check(part)


def _check(path: Path) -> None:
    found = path.lstat()
    if not stat.S_ISREG(found.st_mode) or found.st_uid not in (os.geteuid(), _owner_for_root(path.parent)):
        raise PermissionError(f"{path} is not a plain file of this user's.")
    if not found.st_mode & stat.S_IWUSR:  # SQLite would give its log that mode too, for good.
        raise PermissionError(f"{path} is read-only.")
    if found.st_mode & 0o077:
        path.chmod(found.st_mode & 0o700)
