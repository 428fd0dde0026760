"""Allocate slots to trials, and map config keys to the script's flags."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from psstrategy.autotune.options import AutotuningOptions, validate_arg_mappings
from psstrategy.autotune.script_flags import replace_flag_value
from psstrategy.launch.hostfile import Resources
from psstrategy.launch.spec import StrPath
from psstrategy.strategy.validators import integer_validator


class ResourceManager:
    """Allocates disjoint slots to parallel trials. It starts no process and writes no file.

    `hosts` is a list of names or one comma-separated string, each host with `num_gpus_per_node`
    slots; or a result of `read_hostfile`, of which at most that many slots per host are used.
    """

    def __init__(
        self,
        args: argparse.Namespace | None,
        hosts: str | Sequence[str] | Mapping[str, Sequence[int]],
        num_gpus_per_node: int,
        results_dir: StrPath | None,
        exps_dir: StrPath | None,
        arg_mappings: Mapping[str, str] | None,
    ) -> None:
        self.args = args
        self.num_gpus_per_node = integer_validator(1)("num_gpus_per_node", num_gpus_per_node)
        self.results_dir = Path(results_dir or AutotuningOptions.results_dir).expanduser()
        self.exps_dir = Path(exps_dir or AutotuningOptions.exps_dir).expanduser()
        self.arg_mappings = validate_arg_mappings("arg_mappings", arg_mappings)
        if not isinstance(hosts, Mapping):
            names = hosts.split(",") if isinstance(hosts, str) else hosts
            hosts = {name.strip(): range(num_gpus_per_node) for name in names if name.strip()}
        self.nodes: Resources = {
            name: list(slots[:num_gpus_per_node]) for name, slots in hosts.items() if slots
        }
        if not self.nodes:
            raise ValueError("hosts must name at least one host with a slot")

    @property
    def slot_count(self) -> int:
        return sum(map(len, self.nodes.values()))

    def allocate_slots(self, slot_counts: Sequence[int]) -> list[Resources]:
        """Return slots for the longest prefix of the trials that fits at once.

        A trial uses a single host if one has enough free slots. The first trial always gets an
        allocation, even if it needs more slots than there are.
        """
        free_slots = {host: list(slots) for host, slots in self.nodes.items()}
        allocations: list[Resources] = []
        for slot_count in slot_counts:
            if allocations and slot_count > sum(map(len, free_slots.values())):
                break
            largest_host = max(free_slots, key=lambda host: len(free_slots[host]))
            fits_one_host = len(free_slots[largest_host]) >= slot_count
            allocation, missing_count = {}, slot_count
            for host in [largest_host] if fits_one_host else free_slots:
                if slots := free_slots[host][:missing_count]:
                    allocation[host], free_slots[host] = slots, free_slots[host][len(slots) :]
                    missing_count -= len(slots)
            allocations.append(allocation)
        return allocations

    def build_script_args(self, values: Mapping[str, Any]) -> list[str]:
        """Return the script's arguments, with the flag of each mapped key set to its value."""
        arguments = list(self.args.user_args) if self.args else []
        for key, flag in self.arg_mappings.items():
            if values.get(key) is not None:
                arguments = replace_flag_value(arguments, flag, values[key])
        return arguments
