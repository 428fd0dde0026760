import pytest

from psstrategy.transport.addresses import parse_address


@pytest.mark.parametrize("address", ["host", ":1", "::1:5", "host:port", "host:70000"])
def test_invalid_address_error_shows_the_expected_form(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        parse_address(address)
