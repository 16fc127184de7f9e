"""A slow link on one machine: two network namespaces, joined by a veth under a token bucket."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

INTERFACE = "slow0"
CLONE_NEWNET = 0x40000000


class Unavailable(Exception):
    """This machine, or this user, cannot make the link."""


def _run(*command: str) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise Unavailable(f"it needs root and iproute2; `{' '.join(command)}`: {cause}") from error


@contextmanager
def limited(rate: str) -> Iterator[list[str]]:
    """The names of the two namespaces. The machine's own network is never touched."""
    first, second = spaces = [f"muon-bench-{os.getpid()}-{end}" for end in range(2)]
    with ExitStack() as stack:
        for space in spaces:
            _run("ip", "netns", "add", space)
            stack.callback(_run, "ip", "netns", "delete", space)
        peer = "peer", "name", INTERFACE, "netns", second
        _run("ip", "-n", first, "link", "add", INTERFACE, "type", "veth", *peer)
        for host, space in enumerate(spaces, 1):
            _run("ip", "-n", space, "address", "add", f"192.0.2.{host}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _run("ip", "-n", space, "link", "set", interface, "up")
            bucket = "tbf", "rate", rate, "burst", "256kb", "latency", "100ms"
            _run("tc", "-n", space, "qdisc", "add", "dev", INTERFACE, "root", *bucket)
        yield spaces


def enter(space: str) -> str:
    """Move this process into a namespace, and return the interface that leads to the other."""
    with open(f"/run/netns/{space}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {space}")
    return INTERFACE
