import errno
import ssl
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from psstrategy.checkpoint import CheckpointDirectory, CorruptCheckpointError, redact_url
from psstrategy.checkpoint.transient_errors import is_transient_error
from psstrategy.errors import CheckpointError
from tests.checkpoint.sharded_model import ShardedModel, flip_bit, get_first_file

PASSWORD = "pass%40word"


class RemoteDiskFileSystem(DirFileSystem):
    """Like SFTP: not local, with directories and a rename. Its paths keep the URL's password."""

    protocol = "remotedisk"
    async_impl = False

    def __init__(self):
        super().__init__("/", LocalFileSystem())

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("remotedisk://")

    def _join(self, path):
        return urlsplit(f"//{path}").path

    def ls(self, path, detail=True):
        infos = self.fs.ls(self._join(path), detail=True)
        return [info | {"name": f"{path}/{Path(info['name']).name}"} for info in infos]


@pytest.fixture
def remote_url(tmp_path):
    fsspec.register_implementation("remotedisk", RemoteDiskFileSystem, clobber=True)
    return f"remotedisk://user:{PASSWORD}@localhost{tmp_path}/job"


def test_remote_file_system_with_directories_is_written_and_pruned(remote_url, model, tmp_path):
    directory = CheckpointDirectory(remote_url)
    directory.remove_probe(directory.write_probe())
    names = [model.save_checkpoint(directory).name for _ in range(3)]
    assert sorted(path.name for path in (tmp_path / "job").iterdir()) == names[1:]
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()


def test_password_is_in_no_file_or_message(remote_url, model, tmp_path, monkeypatch):
    directory = CheckpointDirectory(remote_url)
    directory.acquire_ownership(f"job at {remote_url}")
    flip_bit(get_first_file(tmp_path / "job", model.save_checkpoint(directory)))
    with pytest.raises(CorruptCheckpointError, match=r"user:\*\*\*@localhost"):
        ShardedModel.from_checkpoint(directory)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "damaged.txt" in {path.name for path in paths}
    assert not any(PASSWORD.encode() in path.read_bytes() for path in paths)
    directory.release_ownership()

    def fail_login(self, path, detail):
        raise PermissionError(f"{path}: wrong password pass@word")

    monkeypatch.setattr(RemoteDiskFileSystem, "ls", fail_login)
    with pytest.raises(CheckpointError, match=r"wrong password \*\*\*") as error_info:
        directory.list_candidates()
    text = "".join(traceback.format_exception(error_info.value))
    assert PASSWORD not in text
    assert "pass@word" not in text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sftp://user:secret@host:22/job", "sftp://user:***@host:22/job"),
        ("s3://key:se/cr@et@bucket/job", "s3://key:***@bucket/job"),
        ("zip://job::ftp://:secret@host/a.zip", "zip://job::ftp://:***@host/a.zip"),
        ("az://container/job?sv=1&sig=secret", "az://container/job?sv=***&sig=***"),
        ("sftp://host:22/user@example", None),
        ("abfs://container@account/12:30/a@b", None),
        ("/data/job?lr=0.1", None),
    ],
)
def test_redact_url_replaces_only_secrets(url, expected):
    assert redact_url(url) == (expected or url)


def test_unknown_protocol_is_reported_without_password():
    with pytest.raises(ValueError, match=r"typo://user:\*\*\*@host.*Protocol not known"):
        CheckpointDirectory(f"typo://user:{PASSWORD}@host/job")


def create_http_error(**attributes):
    return type("HttpError", (Exception,), attributes)()


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (ConnectionRefusedError(), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (create_http_error(code=503), True),
        (create_http_error(status_code=429), True),
        (create_http_error(status=401), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (OSError(errno.EIO, "Input/output error"), False),
        (ssl.SSLCertVerificationError(), False),
    ],
)
def test_errors_are_classified_through_their_cause(error, is_transient):
    wrapper = OSError("request failed")
    wrapper.__cause__ = error
    assert is_transient_error(error) == is_transient_error(wrapper) == is_transient
