"""What `--output` does to the file that it names."""

import os
import resource
import signal
import stat
from pathlib import Path

import pytest

from onnxserve.cli.files.saving import check_is_not_input, output_to
from onnxserve.core.errors import CommandFailed
from support.folders import write

EARLIER = "earlier result"


def save(target, content=b"new"):
    with output_to(target) as (file, _):
        file.write(content)


@pytest.fixture
def earlier(tmp_path):
    return write(tmp_path / "out.json", EARLIER)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_mode_and_its_reader_sees_no_mixture(earlier, mode):
    earlier.chmod(mode)
    with earlier.open() as reader:
        save(earlier)
        assert reader.read() == EARLIER
    assert (earlier.read_text(), stat.S_IMODE(earlier.stat().st_mode)) == ("new", mode)
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner(earlier):
    os.chown(earlier, 1234, 5678)
    save(earlier)
    assert (earlier.stat().st_uid, earlier.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("content", [b"new", b"a result that is longer than the earlier one"])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_stays_one(earlier, link, content):
    other = earlier.with_name("other.json")
    link(other, earlier)
    save(other, content)
    assert other.samefile(earlier) and earlier.read_bytes() == content


def test_a_link_to_nothing_yet_is_followed(tmp_path):
    (tmp_path / "latest.json").symlink_to("first.json")
    save(tmp_path / "latest.json")
    assert (tmp_path / "first.json").read_text() == "new"


def test_lack_of_room_costs_a_hard_linked_file_nothing(earlier):
    earlier.with_name("other.json").hardlink_to(earlier)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN  # So that a write fails instead.
    try:
        with pytest.raises(OSError, match="too large"), output_to(earlier) as (file, _):
            file.write(b"x" * 100)
            file.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert earlier.read_text() == EARLIER


def test_a_pipe_gets_all_or_nothing_and_stays_a_pipe(tmp_path):
    pipe = tmp_path / "pipe.json"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(CommandFailed), output_to(pipe) as (file, _):
            file.write(b"half")
            raise CommandFailed("it failed")
        save(pipe)
        assert reader.read() == b"new" and pipe.is_fifo()


def test_a_descriptor_that_appends_is_appended_to(earlier):
    with earlier.open("ab") as log:
        save(Path(f"/dev/fd/{log.fileno()}"))
    assert earlier.read_text() == EARLIER + "new"


def test_standard_output_may_not_be_the_input(earlier):
    own = os.dup(1)
    try:
        with earlier.open("ab") as file, pytest.raises(CommandFailed, match="being read"):
            os.dup2(file.fileno(), 1)
            check_is_not_input(None, earlier)
    finally:
        os.dup2(own, 1)
        os.close(own)


def test_a_folder_is_refused_before_the_job(tmp_path):
    with pytest.raises(CommandFailed, match="is a folder"), output_to(tmp_path):
        pytest.fail("the job began")
