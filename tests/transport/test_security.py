import os

import pytest

from psstrategy.transport.security import ConnectionConfig, TlsConfig


@pytest.fixture
def config_home(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PSSTRATEGY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path


def test_default_token_is_shared_and_readable_only_by_its_owner(config_home):
    assert ConnectionConfig.from_env() == ConnectionConfig.from_env()
    path = config_home / "psstrategy" / "token"
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o440, 0o660, 0o620, 0o644, 0o602])
def test_token_file_is_writable_by_its_owner_and_readable_by_its_group_at_most(
    config_home, monkeypatch, mode
):
    path = config_home / "token"
    path.write_text("secret\n")
    path.chmod(mode)
    monkeypatch.setenv("PSSTRATEGY_TOKEN_FILE", str(path))
    if mode in (0o600, 0o400, 0o640, 0o440):
        assert ConnectionConfig.from_env().token == "secret"
    else:
        with pytest.raises(ValueError, match=f"mode {mode:04o}.*chmod 600.*defaultMode"):
            ConnectionConfig.from_env()


def test_config_round_trips_through_environment_and_hides_secrets_in_repr(config_home, monkeypatch):
    config = ConnectionConfig("secret", TlsConfig("certificate", "hidden", "authority"), True, 3.0)
    for name, value in config.to_env().items():
        monkeypatch.setenv(name, value)
    assert ConnectionConfig.from_env() == config
    assert "secret" not in repr(config) and "hidden" not in repr(config)


def test_plaintext_is_limited_to_loopback_unless_allowed():
    for address in ("127.0.0.1:1", "localhost:1", "[::1]:1"):
        ConnectionConfig("t").validate_address(address)
    with pytest.raises(ValueError, match="needs TLS"):
        ConnectionConfig("t").validate_address("0.0.0.0:1")
    ConnectionConfig("t", allow_plaintext=True).validate_address("0.0.0.0:1")
