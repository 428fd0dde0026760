import pytest

from psstrategy.launch import filter_resources, read_hostfile

HOSTS = {"a": [0, 1, 2, 3], "b": [0, 1]}


@pytest.fixture
def parse_hostfile(tmp_path):
    def parse_hostfile(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(path)

    return parse_hostfile


@pytest.mark.parametrize(
    "content",
    [
        "b slots=2\na slots=4",
        "\ufeffb slots=2\r\n\r\na slots=4\r\n",
        "# comment\n\tb\tslots=2\t# old\n  a   Slots = 4#new\n\n",
        b"# caf\xe9\rb slots=2\ra slots=4\r",
    ],
)
def test_hosts_keep_file_order_with_any_whitespace_and_line_endings(parse_hostfile, content):
    assert list(parse_hostfile(content).items()) == [("b", [0, 1]), ("a", [0, 1, 2, 3])]


@pytest.mark.parametrize("name", ["10.0.0.1", "fd00::1", "[fd00::1]", "me@node_1.example.org"])
def test_addresses_and_user_prefixes_are_valid_host_names(parse_hostfile, name):
    assert parse_hostfile(f"{name} slots=1") == {name: [0]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a slots=1\n\nA slots=2", "line 3: the host A is already on line 1"),
        ("a slots=1\nb", "line 2: expected 'NAME slots=N'"),
        ("a slots=two", "line 1: expected"),
        ("a slots=-1", "line 1: expected"),
        ("a slots=1 b slots=1", "line 1: expected"),
        ("a slots=999999999", "at most 4096 slots"),
        ("-v slots=1", "line 1: '-v' is not a host name"),
        ("a;b slots=1", "is not a host name"),
        ("# nothing\n", "lists no host"),
        ("a slots=1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_hostfile_error_names_cause(parse_hostfile, content, message):
    with pytest.raises(ValueError, match=message):
        parse_hostfile(content)


def test_missing_hostfile_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="cannot read the hostfile"):
        read_hostfile(tmp_path / "none")


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, HOSTS),
        ({"include": "b"}, {"b": [0, 1]}),
        ({"include": "b:1@a:3,0@a:0,2"}, {"a": [0, 2, 3], "b": [1]}),
        ({"include": "a:1@a"}, {"a": [0, 1, 2, 3]}),
        ({"exclude": "a:1@b"}, {"a": [0, 2, 3]}),
        ({"exclude": "b:0@b:1"}, {"a": [0, 1, 2, 3]}),
    ],
)
def test_filters_merge_sort_and_omit_hosts_without_slots(filters, expected):
    assert list(filter_resources(HOSTS, **filters).items()) == list(expected.items())
    assert HOSTS["a"] == [0, 1, 2, 3]


def test_filters_accept_host_names_containing_separators():
    hosts = {"fd00::1": [0, 1], "me@b": [0, 1], "c": [0]}
    assert filter_resources(hosts, include="fd00::1@me@b:1") == {"fd00::1": [0, 1], "me@b": [1]}
    assert filter_resources(hosts, include="fd00::1:1") == {"fd00::1": [1]}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"include": "c"}, "unknown host 'c'"),
        ({"exclude": "b:2"}, "b has no slot 2"),
        ({"include": "a:x"}, "must be comma-separated integers"),
        ({"include": "a", "exclude": "b"}, "not both"),
    ],
)
def test_invalid_filters_are_rejected(filters, message):
    with pytest.raises(ValueError, match=message):
        filter_resources(HOSTS, **filters)
