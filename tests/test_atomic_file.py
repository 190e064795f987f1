"""Replacing a file in one step, which exports, charts and the disk cache share."""

import multiprocessing
import os
import signal
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from attnmux.atomic_file import check_replaceable, remove_abandoned, replacing


def write(path, text="new"):
    with replacing(path) as new:
        new.unlink()  # safetensors puts a private file of its own in this place.
        new.touch(0o600)
        new.write_text(text)


@pytest.mark.parametrize("mode", [None, 0o600, 0o664, 0o444])
def test_a_file_keeps_its_permissions_and_a_new_one_follows_the_umask(mode, tmp_path):
    path, umask = tmp_path / ("x" * 255), os.umask(0o027)
    try:
        if mode is not None:
            path.touch()
            path.chmod(mode)
            os.utime(path, (1, 1))
        write(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == (mode or 0o640) and path.stat().st_mtime > 1
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owners(tmp_path):
    (path := tmp_path / "x").touch()
    os.chown(path, 123, 456)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (123, 456)


def test_no_one_else_can_read_the_file_before_it_has_its_permissions(tmp_path):
    with replacing(tmp_path / "x") as new:
        assert stat.S_IMODE(new.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("exists", [True, False])
def test_a_chain_of_links_is_followed(exists, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    if exists:
        (tmp_path / "elsewhere/real").write_text("old")
    (tmp_path / "second").symlink_to("elsewhere/real")
    (tmp_path / "first").symlink_to("second")
    write(tmp_path / "first")
    assert (tmp_path / "elsewhere/real").read_text() == "new" and (tmp_path / "first").is_symlink()


@pytest.mark.parametrize("action", [write, check_replaceable])
@pytest.mark.parametrize("name", ["pipe", "folder", "link", "loop", "absent/x", "pipe/x"])
def test_what_cannot_be_replaced_stays_and_is_named(action, name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "loop").symlink_to("loop")
    before = {x: x.lstat().st_ino for x in tmp_path.rglob("*")}
    with pytest.raises(OSError) as raised:
        action(tmp_path / name)
    assert raised.value.filename == str(tmp_path / name)
    assert {x: x.lstat().st_ino for x in tmp_path.rglob("*")} == before


def names_in(folder):
    return sorted(x.name for x in folder.iterdir())


def die_while_writing(path):
    with replacing(path) as new:
        new.with_name(".tmp-of-a-library").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


def test_what_killed_writers_left_goes_with_the_next_file(tmp_path):
    for name in "abc":
        child = multiprocessing.get_context("fork").Process(target=die_while_writing, args=[tmp_path / name])
        child.start()
        child.join()
        assert len(names_in(tmp_path)) == 1
    write(tmp_path / "d")
    assert names_in(tmp_path) == ["d"]


def test_a_writer_whose_folder_is_removed_before_it_is_locked_makes_another(tmp_path, monkeypatch):
    def swept_once(*arguments):
        monkeypatch.undo()
        folder = tempfile.mkdtemp(*arguments)
        remove_abandoned(tmp_path)
        assert not names_in(tmp_path)
        return folder

    monkeypatch.setattr(tempfile, "mkdtemp", swept_once)
    write(tmp_path / "a")
    assert names_in(tmp_path) == ["a"]


def test_writers_at_once_leave_each_other_alone(tmp_path):
    with replacing(tmp_path / "slow") as new, ThreadPoolExecutor(4) as pool:
        new.write_text("slow")
        list(pool.map(lambda i: write(tmp_path / "shared", str(i % 10) * 1000), range(100)))
    assert names_in(tmp_path) == ["shared", "slow"] and (tmp_path / "slow").read_text() == "slow"
    assert len(set(text := (tmp_path / "shared").read_text())) == 1 and len(text) == 1000
