"""A loopback-only network namespace, for peers that would use external addresses."""

from pathlib import Path

import psutil


def isolate_command(command: list[str], home: Path) -> list[str]:
    """Wrap `command` in a new network namespace. If that fails, `command` does not run."""
    # Ray queries cloud metadata addresses even with usage statistics off, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return [
        *("unshare", "--net", "--map-root-user", "env", f"HOME={home}", "NO_GCE_CHECK=true"),
        *("RAY_USAGE_STATS_ENABLED=0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"),
        *("sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command),
    ]


def require_isolation() -> None:
    if any(name != "lo" and stats.isup for name, stats in psutil.net_if_stats().items()):
        raise SystemExit("This peer requires network isolation: use python -m benchmarks.compare")
