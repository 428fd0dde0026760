"""A guard for records whose keys another package defines."""


def require_round_trip(original: object, decoded: object) -> None:
    """Fail if a conversion lacks a key that was added to the record, and would silently drop it."""
    if decoded != original:
        raise NotImplementedError(f"the protocol cannot carry {original!r:.2000}")
