"""Replacing a file so that a reader finds the old one or the new one, and never a part of either.

The new file is written in a private folder beside the old one, because a library that writes it may make
temporary files of its own. Its writer holds a lock on that folder. The system frees the lock of a process
that is killed, which tells the next writer that the folder can go.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _SUFFIX = ".attnmux-", ".part"
# Windows and some file systems cannot lock a folder. Nothing counts as abandoned there.
_NO_LOCK = (OSError, ImportError)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, whose file takes the place of `path` if the block raises nothing.

    A link is followed, and a file that exists keeps its permissions. Any OSError names `path`.
    """
    with _naming(path), _staging_folder(target := _target_of(path)) as folder:
        new = folder / "new"
        new.touch()
        default_mode = new.stat().st_mode  # It follows the umask, which some libraries ignore.
        yield new
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        new.chmod(default_mode)
        with contextlib.suppress(FileNotFoundError):
            _copy_permissions(target, new)
        new.replace(target)


def check_replaceable(path: Path) -> None:
    """Raises the OSError that `replacing` would start with, and leaves the file as it is."""
    with _naming(path), _staging_folder(_target_of(path)):
        pass


def remove_abandoned(parent: Path) -> None:
    """Removes what killed writers have left in this folder."""
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(*_NO_LOCK), _locked(folder):
            shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, or raises BlockingIOError if another writer has.

    A lock file would not do: it is removed with the folder, and two processes could then each lock one.
    """
    import fcntl

    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.stat()  # The last holder of the lock may have removed the folder.
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from error


def _target_of(path: Path) -> Path:
    """Follows links. A rename would destroy a device, a pipe or a socket, so those are refused."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := path.stat().st_mode):
            if stat.S_ISDIR(mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            raise OSError(errno.EINVAL, "Not a regular file")
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    remove_abandoned(target.parent)
    while True:
        with contextlib.ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, target.parent))
            try:
                stack.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):
                continue  # Another writer took the folder for abandoned, just before it was locked.
            except _NO_LOCK:
                pass
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            return


def _copy_permissions(old: Path, new: Path) -> None:
    """The owner and the group are kept as far as this user may give a file away."""
    found = old.stat()
    for owners in ((-1, found.st_gid), (found.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, *owners)
    shutil.copystat(old, new)  # Unlike the mode alone, this includes an access control list.
    os.utime(new)
