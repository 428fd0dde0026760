"""Start a peer: `python -m benchmarks.compare.peer_launcher MODULE DIRECTORY ROLE...`.

A role is "server" or a rank. Imports are minimal, because they count towards start-up time.
"""

import os
import subprocess
import sys


def main(module: str, directory: str, *roles: str) -> int:
    processes = [
        subprocess.Popen([sys.executable, "-m", module, directory, role]) for role in roles
    ]
    role_per_pid = {process.pid: role for process, role in zip(processes, roles, strict=True)}
    try:
        while any(role != "server" for role in role_per_pid.values()):
            pid, wait_status = os.wait()
            role = role_per_pid.pop(pid)
            if wait_status:
                print(f"role {role} exited with status {os.waitstatus_to_exitcode(wait_status)}")
                return 1
        return 0
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
