import math
import os
import queue
import signal
import sys

import psutil
import pytest

from psstrategy.launch.agent import daemon
from psstrategy.launch.agent.client import AgentClient
from psstrategy.launch.agent.connection import SubprocessConnection, build_agent_command

FORKING_SCRIPT = """
import os, time
for should_detach in (False, True):
    if not os.fork():
        if should_detach:
            os.setsid()
        os.write(1, b"%d\\n" % os.getpid())
        break
time.sleep(100)
"""


class AgentHarness:
    def __init__(self, command):
        self.events = queue.SimpleQueue()
        self.connection = SubprocessConnection("localhost", command)
        self.client = AgentClient(
            self.connection, lambda _, event: self.events.put(event), timeout_seconds=math.inf
        )

    def start_script(self, source):
        self.client.start_process(0, ["-c", source], env={}, default_env={})
        return self.wait_for_event("started")["pid"]

    def wait_for_event(self, *kinds):
        while (event := self.events.get(timeout=30))["kind"] not in kinds:
            pass
        return event

    def start_process_tree(self):
        pids = [self.start_script(FORKING_SCRIPT)]
        while len(pids) < 3:
            pids += map(int, self.wait_for_event("output")["data"].split())
        return pids

    def close(self):
        self.client.close()
        self.client.wait_closed()


@pytest.fixture
def agent():
    agent = AgentHarness(build_agent_command(timeout_seconds=math.inf))
    yield agent
    agent.close()


def test_output_arrives_in_whole_lines_before_exit_event(agent):
    agent.start_script(
        "import os, time\n"
        "for part in (b'one \\xff', b' two\\nthr', b'ee\\nrest'):\n"
        "    os.write(1, part); time.sleep(0.02)\n"
        "raise SystemExit(3)"
    )
    chunks = []
    while (event := agent.wait_for_event("output", "exited"))["kind"] == "output":
        chunks.append(event["data"].encode("latin-1"))
    assert b"".join(chunks) == b"one \xff two\nthree\nrest"
    assert all(chunk.endswith(b"\n") for chunk in chunks[:-1])
    assert event["exit_code"] == 3


def test_stop_continue_and_kill_are_reported(agent):
    pid = agent.start_script("import time; time.sleep(100)")
    for signal_number, kind in [(signal.SIGSTOP, "stopped"), (signal.SIGCONT, "continued")]:
        os.kill(pid, signal_number)
        agent.wait_for_event(kind)
    agent.client.kill_process(0)
    assert agent.wait_for_event("exited")["exit_code"] == -signal.SIGKILL


def test_close_kills_stopped_children_and_detached_grandchildren(agent):
    pids = agent.start_process_tree()
    os.kill(pids[0], signal.SIGSTOP)
    agent.client.close()
    agent.wait_for_event("disconnected")
    assert not any(map(psutil.pid_exists, pids))


def test_agent_kills_its_processes_after_input_timeout():
    agent = AgentHarness(build_agent_command(timeout_seconds=1.5))
    pids = agent.start_process_tree()
    agent.connection.write = lambda data: None
    agent.wait_for_event("disconnected")
    agent.close()
    assert not any(map(psutil.pid_exists, pids))


def test_slot_without_visible_gpu_on_agent_host_is_rejected(agent):
    env = {"CUDA_VISIBLE_DEVICES": "4"}
    agent.client.start_process(0, ["-c", ""], env=env, default_env={}, gpu_index=1)
    assert "slot 1 has no GPU" in agent.wait_for_event("error", "started")["message"]


@pytest.mark.parametrize(("platform", "is_port_free"), [("linux", False), ("darwin", True)])
def test_reserved_port_is_released_for_server_except_on_linux(platform, is_port_free):
    source = (
        "import ctypes, runpy, subprocess, sys\n"
        f"sys.platform = {platform!r}\n"
        f"runpy.run_path({daemon.__file__!r}, run_name='__main__')"
    )
    agent = AgentHarness([sys.executable, "-c", source, "inf"])
    agent.client.reserve_port(0, hosts=["127.0.0.1"], port=0)
    port = agent.wait_for_event("port_reserved")["port"]
    # Without SO_REUSEADDR this fails on Linux whenever a server's bind would fail on macOS.
    agent.start_script(f"import socket; socket.socket().bind(('127.0.0.1', {port}))")
    exit_code = agent.wait_for_event("exited")["exit_code"]
    agent.close()
    assert (exit_code == 0) == is_port_free


def test_port_reservation_falls_back_to_next_host(agent):
    agent.client.reserve_port(0, hosts=["192.0.2.1", "127.0.0.1"], port=0)
    assert agent.wait_for_event("port_reserved")["host"] == "127.0.0.1"
