from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from msctx.host.cpulist import format_list, parse_list
from msctx.host.placement import place
from tests.host.hosts import A2, host_of


@st.composite
def hosts(draw, known=True):
    sockets = draw(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=4))
    sockets[0][0] += 1
    node = st.integers(0, sum(map(len, sockets)) - 1)
    devices = draw(st.lists(node if known else node | st.none(), min_size=1, max_size=10))
    return host_of(sockets, devices, threads=draw(st.integers(1, 2)))


def cores_of(host):
    return {core: node for node in host.nodes for core in node.cores}


def assigned_cores(host, assignment):
    return [core for core in cores_of(host) if core[0] in assignment.cpus]


def test_the_common_atlas_800():
    assignments = place(A2, 8).assignments
    assert [assignment.nodes for assignment in assignments] == [(6,), (7,), (4,), (5,), (0,), (1,), (2,), (3,)]
    assert assignments[0].cpus == tuple(range(144, 168))


def test_a_spill_goes_to_the_nearest_node():
    host = host_of([[2, 2, 2]], [0, 0, 1])
    assert [assignment.nodes for assignment in place(host, 3).assignments] == [(0,), (2,), (1,)]


def test_unknown_locality_gives_node_aligned_slices_and_says_so():
    placement = place(host_of([[80, 80]] * 4, [None] * 16), 16)
    assert [(assignment.nodes, len(assignment.cpus)) for assignment in placement.assignments] == [
        ((rank // 2,), 40) for rank in range(16)
    ]
    assert "unknown" in placement.notes[0]


@given(hosts(known=False))
def test_ranks_get_whole_cores_and_share_only_when_they_must(host):
    ranks = len(host.devices)
    placement = place(host, ranks)
    for assignment in placement.assignments:
        assert assignment.cpus == tuple(sorted(cpu for core in assigned_cores(host, assignment) for cpu in core)) != ()
    uses = Counter(cpu for assignment in placement.assignments for cpu in assignment.cpus)
    too_few = len(cores_of(host)) < ranks
    assert (max(uses.values()) > 1) == too_few == any("share" in warning for warning in placement.warnings)


@given(hosts())
def test_a_socket_with_room_keeps_its_ranks_and_shares_all_its_cores_evenly(host):
    assignments, node_of = place(host, len(host.devices)).assignments, cores_of(host)
    if len(node_of) < len(assignments):
        return
    room = Counter(node.socket for node in node_of.values())
    wanted = Counter(host.nodes[device.node].socket for device in host.devices)
    shares = {}
    for assignment, device in zip(assignments, host.devices, strict=True):
        (socket,) = {node_of[core].socket for core in assigned_cores(host, assignment)}
        home = host.nodes[device.node]
        assert socket == home.socket or wanted[home.socket] > room[home.socket]
        shares.setdefault(socket, []).append(len(assigned_cores(host, assignment)))
    for socket, sizes in shares.items():
        assert sum(sizes) == room[socket]
        assert max(sizes) - min(sizes) <= 1


@given(hosts())
def test_no_rank_spills_while_a_stranger_sits_on_its_node(host):
    assignments, node_of = place(host, len(host.devices)).assignments, cores_of(host)
    if len(node_of) < len(assignments):
        return
    away = [
        (device.node, node_of[core].id)
        for assignment, device in zip(assignments, host.devices, strict=True)
        for core in assigned_cores(host, assignment)
        if node_of[core].id != device.node
    ]
    assert not {home for home, _ in away} & {visited for _, visited in away}


@given(hosts(known=False), st.data())
def test_two_jobs_with_different_devices_never_collide(host, data):
    first = data.draw(st.sets(st.sampled_from(host.devices)))
    jobs = [[device for device in host.devices if (device in first) == which] for which in (True, False)]
    if all(jobs) and len(cores_of(host)) >= len(host.devices):
        one, other = (
            {cpu for assignment in place(host, len(job), job).assignments for cpu in assignment.cpus} for job in jobs
        )
        assert not one & other


@given(st.sets(st.integers(0, 99)))
def test_cpu_lists_round_trip(cpus):
    assert parse_list(format_list(cpus)) == sorted(cpus)
