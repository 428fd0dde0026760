import pytest
from cryptography import x509

from psstrategy.errors import JobError
from psstrategy.launch import JobSpec
from psstrategy.launch.network import (
    build_connection_env,
    create_connection_config,
    get_bind_candidates,
)
from psstrategy.transport.addresses import format_address
from psstrategy.transport.certificates import generate_certificate

SPEC = JobSpec("train.py")


def test_loopback_job_gets_new_token_and_no_certificate():
    first, second = (create_connection_config(SPEC, ["127.0.0.1"], ["127.0.0.1"]) for _ in range(2))
    assert first.tls is None
    assert first.token != second.token


@pytest.mark.parametrize(("advertised", "bound"), [("node-1", "::"), ("127.0.0.1", "0.0.0.0")])
def test_non_loopback_job_gets_certificate_unless_plaintext_is_allowed(advertised, bound):
    assert create_connection_config(SPEC, [advertised], [bound]).tls
    assert not create_connection_config(
        JobSpec("train.py", allow_plaintext=True), [advertised], [bound]
    ).tls


def test_certificate_covers_names_and_ipv4_and_ipv6_addresses():
    hosts = ["node-1", "10.0.0.2", "fd00::3"]
    certificate = x509.load_pem_x509_certificate(generate_certificate(hosts).certificate.encode())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names] == hosts


def test_only_servers_get_private_key():
    config = create_connection_config(SPEC, ["node-1"], ["::"])
    assert "PRIVATE KEY" in str(build_connection_env(config, is_server=True))
    assert "PRIVATE KEY" not in str(build_connection_env(config, is_server=False))


def test_user_certificate_is_used_and_wrong_host_or_key_is_rejected(tmp_path):
    tls, unrelated_tls = generate_certificate(["a"]), generate_certificate(["a"])
    certificate_path, key_path = tmp_path / "certificate", tmp_path / "key"
    certificate_path.write_text(tls.certificate)
    key_path.write_text(tls.key)
    spec = JobSpec("train.py", tls_certificate=certificate_path, tls_key=key_path)
    assert create_connection_config(spec, ["a"], ["::"]).tls == tls
    with pytest.raises(JobError, match="not valid for 'b'"):
        create_connection_config(spec, ["a", "b"], ["::", "::"])
    key_path.write_text(unrelated_tls.key)
    with pytest.raises(ValueError, match="KEY_VALUES_MISMATCH"):
        create_connection_config(spec, ["a"], ["::"])


def test_servers_prefer_most_specific_bind_address():
    assert get_bind_candidates(SPEC, "127.0.0.1") == ["127.0.0.1"]
    assert get_bind_candidates(SPEC, "10.0.0.2")[0] == "10.0.0.2"
    assert get_bind_candidates(JobSpec("train.py", bind="[fd00::2]"), "node-1") == ["fd00::2"]
    assert format_address("fd00::2", 7) == "[fd00::2]:7"
