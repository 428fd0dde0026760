"""Build the command that trains with a configuration, and write the files that it reads."""

import argparse
import copy
import functools
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psstrategy.autotune.config import TunerConfig, normalize_key
from psstrategy.autotune.resources import ResourceManager
from psstrategy.autotune.script_flags import replace_flag_value
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.launch import parse_args
from psstrategy.launch.redaction import redact_arguments


def write_trial_files(
    resources: ResourceManager,
    tuner_config: TunerConfig,
    config: TrialConfig,
    profile: ScriptProfile | None,
    *,
    strategy_path: Path,
    config_path: Path,
    dump_directory: Path | None = None,
) -> argparse.Namespace:
    """Write the strategy and config files, and return the launcher arguments that use them.

    `profile` is None until a baseline has run. `dump_directory` overrides the strategy's directory
    for debug dumps.
    """
    args, values = argparse.Namespace(**vars(resources.args)), config.to_config_values()
    args.autotuning, args.config = "", None
    args.workers, args.servers = config.worker_count, config.server_count
    if profile or config.strategy:
        strategy = config.make_strategy(profile.strategy if profile else {"mode": "sync"})
        if dump_directory:
            strategy.set_debug_opt({"dump_fields_path": str(dump_directory)})
        strategy.save(strategy_path)
        args.strategy = str(strategy_path)
    # A script with a batch size flag may derive other values from it, such as a learning rate.
    if any(map(tuner_config.get_mapped_flag, ("batch_size", "train_batch_size"))):
        args.batch_size = None
    elif config.batch_size and not (profile and config.batch_size == profile.batch_size):
        args.batch_size = config.batch_size
    mapped_values = {name: values.get(normalize_key([name])) for name in resources.arg_mappings}
    args.user_args = resources.build_script_args(mapped_values)
    config_path.write_text(json.dumps(_resolve_document(tuner_config, values), indent=2) + "\n")
    if tuner_config.script_flag:
        args.user_args = replace_flag_value(args.user_args, tuner_config.script_flag, config_path)
    return args


def format_command(args: argparse.Namespace) -> str:
    """Return the shell command that `parse_args` parses back to `args`, with secrets redacted."""
    argv = ["psstrategy", "run"]
    for name, default in vars(parse_args(["script"])).items():
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if name.startswith("user_") or value == default:
            continue
        for element in value if isinstance(value, list) else [value]:
            argv += [flag] if element is True else [flag, str(element)]
    separator = ["--"] if args.user_script.startswith("-") else []
    return shlex.join(redact_arguments([*argv, *separator, args.user_script, *args.user_args]))


def _resolve_document(tuner_config: TunerConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's config with each list replaced by one value, and `values` added."""
    document = copy.deepcopy(dict(tuner_config.document))
    for key, (*section_names, name) in tuner_config.path_per_key.items():
        section = functools.reduce(dict.__getitem__, section_names, document)
        if key in values:
            section[name] = values[key]
        elif key in tuner_config.values_per_key:
            section[name] = tuner_config.values_per_key[key][0]
    return document | {
        key: value for key, value in values.items() if key not in tuner_config.path_per_key
    }
