"""Removes the credentials of a storage URL from text that is displayed or stored."""

import re
from urllib.parse import unquote

_PLACEHOLDER = "***"
# A password may contain "/" and "@". The colon of a port, or of "::", does not start one.
_PASSWORD_PATTERN = re.compile(r"://[^/:@\[]*:(?!:|\d*/)((?:(?!::\w+://).)+)@")
_QUERY_VALUE_PATTERN = re.compile(r"[?&][\w.-]+=([^&]+)")
# Replacing shorter values everywhere would also replace parts of unrelated words.
_MIN_SECRET_LENGTH = 6


def redact_url(url: str) -> str:
    """Replace the password and the query values, such as a signature. Local paths are unchanged."""
    if "://" not in url:
        return url
    for pattern in (_PASSWORD_PATTERN, _QUERY_VALUE_PATTERN):
        url = pattern.sub(_redact_match, url)
    return url


def _redact_match(match: re.Match[str]) -> str:
    text = match.string
    return text[match.start() : match.start(1)] + _PLACEHOLDER + text[match.end(1) : match.end()]


def redact_secrets(text: str, url: str) -> str:
    """Replace the secrets of `url` in `text`, which may quote any part of `url`."""
    if "://" not in url:
        return text
    secrets = set()
    for pattern in (_PASSWORD_PATTERN, _QUERY_VALUE_PATTERN):
        for match in pattern.finditer(url):
            secrets |= {match[1], unquote(match[1])}
    for password in _PASSWORD_PATTERN.findall(url):
        text = text.replace(f":{password}@", f":{_PLACEHOLDER}@")
        # s3fs takes the text before the first "/" as the bucket name, and botocore quotes it.
        secrets.add(password.partition("/")[0])
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _PLACEHOLDER)
    return text
