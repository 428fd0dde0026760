"""DeepSpeed's hostfiles and resource filters."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

Resources = dict[str, list[int]]
"""The slot indices of each host."""

_MAX_FILE_BYTES = 1 << 20
_MAX_SLOT_COUNT = 4096
_ENTRY_PATTERN = re.compile(r"(\S+)\s+slots\s*=\s*([0-9]{1,9})", re.IGNORECASE)
# ssh would parse a leading hyphen as an option, and may expand shell syntax.
_HOST_NAME_PATTERN = re.compile(r"(\w[\w.-]*@)?([\w:][\w.:%-]*|\[[\w.:%]+\])", re.ASCII)
_SLOT_LIST_PATTERN = re.compile(r"\s*[0-9]+(\s*,\s*[0-9]+)*\s*")


def validate_host_name(host_name: str) -> None:
    if not _HOST_NAME_PATTERN.fullmatch(host_name):
        raise ValueError(f"{host_name!r} is not a host name, an address or user@host")


def read_hostfile(path: str | os.PathLike[str]) -> Resources:
    """Read lines of `NAME slots=N` into `{name: [0, ..., N - 1]}`, in the file's order."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"the hostfile {path} is larger than the limit of 1 MiB")
    text = content.decode("utf-8-sig", errors="replace")  # Comments may be in any encoding.
    if "\0" in text:
        raise ValueError(f"the hostfile {path} is not UTF-8 text: save it as UTF-8")
    resources: Resources = {}
    line_numbers_by_host: dict[str, int] = {}
    for line_number, line in enumerate(text.splitlines(), start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        try:
            host_name, slot_count = _parse_entry(entry)
            first_line_number = line_numbers_by_host.setdefault(host_name.lower(), line_number)
            if first_line_number != line_number:
                raise ValueError(f"the host {host_name} is already on line {first_line_number}")
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        resources[host_name] = list(range(slot_count))
    if not resources:
        raise ValueError(f"the hostfile {path} lists no host: add lines like 'node-1 slots=4'")
    return resources


def _parse_entry(entry: str) -> tuple[str, int]:
    if not (match := _ENTRY_PATTERN.fullmatch(entry)):
        raise ValueError(f"expected 'NAME slots=N', got {entry!r}")
    host_name, slot_count = match[1], int(match[2])
    validate_host_name(host_name)
    if slot_count > _MAX_SLOT_COUNT:
        raise ValueError(f"a host may have at most {_MAX_SLOT_COUNT} slots, not {slot_count}")
    return host_name, slot_count


def filter_resources(
    resources: Mapping[str, Sequence[int]], include: str = "", exclude: str = ""
) -> Resources:
    """Apply a filter such as `node-1@node-2:0,2`. Hosts with no remaining slots are omitted."""
    if include and exclude:
        raise ValueError("pass --include or --exclude, not both")
    matched_slots = _parse_filter(include or exclude, resources)
    filtered: Resources = {}
    for host_name, slots in resources.items():
        matches = matched_slots.get(host_name, set())
        if remaining_slots := matches if include else set(slots) - matches:
            filtered[host_name] = sorted(remaining_slots)
    return filtered


def _parse_filter(text: str, resources: Mapping[str, Sequence[int]]) -> dict[str, set[int]]:
    slots_by_host: dict[str, set[int]] = {}
    terms = [term.strip() for term in text.split("@") if term.strip()]
    while terms:
        term = terms.pop(0)
        if (
            terms
            and ":" not in term
            and _split_term(f"{term}@{terms[0]}", resources)[0] in resources
        ):
            term = f"{term}@{terms.pop(0)}"  # This @ belongs to user@host.
        host_name, slot_list = _split_term(term, resources)
        if host_name not in resources:
            raise ValueError(
                f"unknown host {host_name!r} in {text!r}: the hosts are {', '.join(resources)}"
            )
        if slot_list is not None and not _SLOT_LIST_PATTERN.fullmatch(slot_list):
            raise ValueError(f"the slots in {term!r} must be comma-separated integers, as in 0,2")
        host_slots = list(resources[host_name])
        slots = set(host_slots if slot_list is None else map(int, slot_list.split(",")))
        if unknown_slots := slots - set(host_slots):
            raise ValueError(f"{host_name} has no slot {min(unknown_slots)}: it has {host_slots}")
        slots_by_host.setdefault(host_name, set()).update(slots)
    return slots_by_host


def _split_term(term: str, resources: Mapping[str, Sequence[int]]) -> tuple[str, str | None]:
    """Split `HOST[:SLOTS]` into the host name and the slot list."""
    if term in resources or ":" not in term:  # An IPv6 address contains colons too.
        return term, None
    host_name, _, slot_list = term.rpartition(":")
    return host_name.strip(), slot_list


def limit_resources(resources: Resources, num_nodes: int, num_gpus: int) -> Resources:
    """The first `num_nodes` hosts and the first `num_gpus` slots of each. -1 keeps them all."""
    if num_nodes > len(resources):
        raise ValueError(f"--num_nodes is {num_nodes}, but there are {len(resources)} hosts")
    host_names = list(resources)[: num_nodes if num_nodes > 0 else None]
    for name in host_names:
        if num_gpus > len(resources[name]):
            raise ValueError(
                f"--num_gpus is {num_gpus}, but {name} has slots={len(resources[name])}"
            )
    return {name: resources[name][: num_gpus if num_gpus > 0 else None] for name in host_names}
