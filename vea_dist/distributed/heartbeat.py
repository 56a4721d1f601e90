"""Ends this process when another rank dies or its host becomes unreachable.

Rank 0 holds an idle TCP connection to each other rank. The heartbeat is TCP keepalive, which the
kernel answers, so a rank that computes, holds the GIL or is suspended never misses one.
"""

import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from vea_dist.distributed.environment import RankInfo

KEEPALIVE_INTERVAL_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 30
CONNECT_TIMEOUT_SECONDS = 60
EXIT_GRACE_SECONDS = 20  # for this rank to report an error that every rank has raised
_FINISHED = b"."


@contextmanager
def monitor_ranks(
    rank_info: RankInfo, master_address: str, broadcast: Callable[[int], int]
) -> Iterator[None]:
    """Exit with code 1 if a peer is lost while the block runs. Every rank must enter it.

    Args:
        rank_info: This process's rank.
        master_address: The host of rank 0.
        broadcast: A collective that returns rank 0's argument on every rank.
    """
    with ExitStack() as stack:
        if rank_info.rank == 0:
            peers = _accept_ranks(rank_info.world_size, broadcast)
        else:
            master = master_address, broadcast(0)
            peers = {0: socket.create_connection(master, CONNECT_TIMEOUT_SECONDS)}
            peers[0].sendall(rank_info.rank.to_bytes(4))
        selector, stopped = stack.enter_context(selectors.DefaultSelector()), threading.Event()
        for rank, connection in peers.items():
            _enable_keepalive(stack.enter_context(connection))
            selector.register(connection, selectors.EVENT_READ, rank)
        thread = threading.Thread(target=_watch_peers, args=(selector, stopped), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stopped.set)
        yield
        for connection in peers.values():
            with suppress(OSError):  # the peer has finished first
                connection.sendall(_FINISHED)


def _accept_ranks(world_size: int, broadcast: Callable[[int], int]) -> dict[int, socket.socket]:
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    peers: dict[int, socket.socket] = {}
    with socket.create_server(
        ("", 0), family=family, backlog=world_size, dualstack_ipv6=has_ipv6
    ) as server:
        server.settimeout(CONNECT_TIMEOUT_SECONDS)
        broadcast(server.getsockname()[1])
        for _ in range(world_size - 1):
            connection, _ = server.accept()
            connection.settimeout(CONNECT_TIMEOUT_SECONDS)
            peers[int.from_bytes(connection.recv(4))] = connection
    return peers


def _enable_keepalive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle_option = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
    for name, value in {
        idle_option: KEEPALIVE_INTERVAL_SECONDS,
        "TCP_KEEPINTVL": KEEPALIVE_INTERVAL_SECONDS,
        "TCP_KEEPCNT": HEARTBEAT_TIMEOUT_SECONDS // KEEPALIVE_INTERVAL_SECONDS - 1,
    }.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _watch_peers(selector: selectors.BaseSelector, stopped: threading.Event) -> None:
    while not stopped.is_set():
        for key, _ in selector.select(timeout=0.1):
            try:
                message = os.read(key.fd, 1)
            except ConnectionResetError:
                message = b""
            except OSError:
                _exit_job(f"The host of rank {key.data} is unreachable.")
            if message != _FINISHED and not stopped.wait(EXIT_GRACE_SECONDS):
                _exit_job(f"Rank {key.data} exited before the job finished.")
            selector.unregister(key.fileobj)


def _exit_job(reason: str) -> None:
    """No exception can reach a main thread that is blocked in a collective."""
    with suppress(OSError):
        os.write(2, f"vea: error: {reason} Run the same command to resume.\n".encode())
    os._exit(1)
