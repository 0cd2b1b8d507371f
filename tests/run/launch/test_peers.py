"""The launches of one job meet on the master's port, and nobody else can speak to them."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from msctx.diagnostics import SetupError
from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.peers import Peers


@pytest.fixture
def node():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with ExitStack() as stack:

        def make(rank, nodes=2):
            return stack.enter_context(closing(Peers(HostGroup(nodes, nodes, rank, *address))))

        make.address = address
        yield make


def meet(*peers, seconds=20):
    with ThreadPoolExecutor(len(peers)) as pool:
        return list(pool.map(lambda each: each.meet(time.monotonic() + seconds), peers))


def test_all_hear_a_failure_and_the_port_is_free_for_the_scheduler(node):
    peers = [node(rank, 3) for rank in range(3)]
    assert meet(*peers) == [set()] * 3
    socket.create_server(node.address).close()
    peers[2].announce("rank 2 failed")
    for each in peers:
        each.wait_for("failure", bool, 20)
    assert [each.failure() for each in peers] == ["rank 2 failed", "rank 2 failed", None]


def test_those_who_came_know_who_did_not(node):
    assert meet(node(0, 3), node(2, 3), seconds=1) == [{1}, {1}]


def test_stray_bytes_and_other_jobs_take_no_place(node):
    master = node(0)
    assert meet(master, seconds=0.3) == [{1}]
    for data in (b"\xff\n", b'[1, "failure", "forged"]\n', b"[" * 3000 + b"\n", b""):
        with socket.create_connection(node.address) as stray:
            stray.sendall(data)
    with pytest.raises(SetupError, match="2 ranks on 2 nodes"):
        meet(node(1, 4))
    assert meet(master, node(1)) == [set(), set()]
    assert (master.failure(), master.lost_node()) == (None, None)
    assert meet(node(1), seconds=0.5) == [{0, 1}]


def test_it_says_nothing_to_a_port_that_is_no_hub(node):
    with socket.create_server(node.address) as scheduler:
        assert meet(node(1), seconds=0.1) == [{0, 1}]
        with scheduler.accept()[0] as connection:
            assert connection.recv(100) == b""


@pytest.mark.parametrize("gone", [0, 1])
def test_a_launch_that_ends_in_order_is_not_lost(node, gone):
    peers = [node(0), node(1)]
    meet(*peers)
    peers[gone].close()
    other = peers[1 - gone]
    assert other.agree_to_restart(True, 20, lambda: False) is None
    assert other.lost_node() is None
