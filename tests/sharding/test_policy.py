"""Policies against networks. Nothing here starts MindSpore's runtime."""

from dataclasses import fields

import pytest
from mindspore import nn

from msctx import Policy, PolicyError
from msctx.config.schema.sharding import STYLE_OPTIONS
from msctx.job.mesh import Mesh
from msctx.sharding import Column, Divide, Replace, Style, register_style
from msctx.sharding.assignment import assign
from msctx.sharding.axis import RankPosition
from msctx.sharding.eager import apply_styles
from msctx.sharding.network import shard_eagerly
from msctx.sharding.ranks import Ranks
from msctx.sharding.styles.style import STYLES


class Resnet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.channels = 8
        self.conv1, self.conv2 = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 6, 1)

    def construct(self, x):
        return x


class Down(nn.Cell):
    def __init__(self):
        super().__init__()
        self.resnets = nn.CellList([Resnet(), Resnet()])


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4)
        self.down_blocks = nn.CellList([Down(), Down(), Down()])
        self.head = nn.Dense(4, 8)


def styled(policy, mesh=None, engine="eager", net=None):
    treatments = assign(net or Net(), policy, mesh or Mesh(mp=4), engine)
    return {path: [style.name for style in each.styles] for path, each in treatments.items() if each.styles}


def test_paths_classes_and_prefixes():
    first = {f"down_blocks.0.resnets.{n}.conv1": ["column"] for n in (0, 1)}
    assert styled(Policy({"down_blocks[0].resnets.*.conv1": "column"})) == first
    assert styled(Policy({"conv1": "column"}).under("resnets[*]").under("down_blocks[0]")) == first
    assert len(styled(Policy({"**.conv2": "row"}))) == 6
    assert len(styled(Policy({Resnet: Divide("channels")}).under("down_blocks.1"))) == 2
    assert styled(Policy({"Dense": "column"}) | Policy({"head": "column"})) == {"head": ["column"]}


def test_a_policy_from_a_config():
    section = {"head": {"style": "column", "split_output": False}, "recompute": ["Resnet"], "stages": "down_blocks"}
    treatments = assign(Net(), Policy.from_mapping(section), Mesh(mp=2, pp=2), "graph")
    assert treatments["head"].styles == [Column(split_output=False)]
    assert sum(each.recomputed for each in treatments.values()) == 6
    stages = {path: each.stage for path, each in treatments.items() if each.stage is not None}
    assert stages == {"table": 0, "down_blocks.0": 0, "down_blocks.1": 0, "down_blocks.2": 1, "head": 1}


def test_every_problem_comes_at_once():
    policy = Policy(
        {"down_blocks.*.resnet.*.conv1": "column", "**.0.resnets.0.conv2": "column", "head": ["row", "column"]}
    )
    with pytest.raises(PolicyError) as caught:
        styled(policy)
    assert str(caught.value).splitlines()[1:] == [
        "  down_blocks.*.resnet.*.conv1 matches no cell; did you mean down_blocks.*.resnets.*.conv1, "
        "down_blocks.*.resnets.*.conv2, down_blocks.*.resnets.*?",
        "  down_blocks.0.resnets.0.conv2: column: out_channels is 6, which does not divide by 4; "
        "change it, or the degree",
        "  head: it has two styles, row and column; narrow one pattern",
    ]


@pytest.mark.parametrize(
    ("make", "mesh", "engine", "cause"),
    [
        (lambda: Policy({"head": "colum"}), Mesh(), "eager", "did you mean column"),
        (lambda: Policy({"head": {"style": "row", "gather": 1}}), Mesh(), "eager", "gather"),
        (lambda: Policy({"table": "column"}), Mesh(), "eager", "it is a Embedding"),
        (lambda: Policy({Resnet: Divide("heads")}), Mesh(), "eager", "no whole number called heads"),
        (lambda: Policy({Resnet: "sequence"}), Mesh(cp=2), "eager", "queries and keys are one argument"),
        (lambda: Policy({Resnet: "sequence"}), Mesh(cp=2), "graph", "sequence needs PyNative mode"),
        (lambda: Policy(compute_dtype="bfloat16"), Mesh(), "graph", "is for PyNative mode"),
        (lambda: Policy({"head": Column(fused=3)}), Mesh(mp=2), "eager", "fused is 3, but the layer has 8"),
        (lambda: Policy({"head": Column(fused=[6, 1, 1])}), Mesh(mp=2), "eager", "fused projection's size is 1"),
        (lambda: Policy({"head": Column(fused="qkv")}), Mesh(mp=2), "eager", "give whole numbers"),
        (lambda: Policy({"head": Column(heads=3)}), Mesh(mp=2), "eager", "neither split over 2 ranks nor copied"),
        (lambda: Policy.shipped("wan"), Mesh(), "eager", "they are autoencoder_kl"),
        (lambda: Policy(stages="down_blocks"), Mesh(pp=2), "eager", "PyNative mode has no pipeline"),
        (lambda: Policy(stages="down_blocks", offset=[0, 0]), Mesh(pp=2), "graph", "must add up to 1"),
        (lambda: Policy(state="zero2") | Policy(state="zero3"), Mesh(), "graph", "disagree on `state`"),
    ],
)
def test_refusals(make, mesh, engine, cause):
    with pytest.raises(PolicyError, match=cause):
        styled(make(), mesh, engine)


def test_tied_weights_must_be_split_alike():
    net = Net()
    net.head._params["weight"] = net.table.embedding_table
    assert styled(Policy({"table": "vocabulary", "head": "column"}), net=net)
    with pytest.raises(PolicyError, match="share"):
        styled(Policy({"table": "vocabulary"}), net=net)


def test_a_replaced_method_and_a_style_of_ones_own():
    @register_style("marked")
    class Marked(Style):
        def eager(self, cell, axis):
            cell.mark = axis

    net, mesh = Net(), Mesh(mp=2)
    policy = Policy({"head": ["marked", Replace("construct", lambda cell, x: (cell.mark.group, x))]})
    apply_styles(assign(net, policy, mesh, "eager"), RankPosition(mesh, 0, lambda axis, _: axis.upper()))
    assert net.head.construct(1) == ("MP", 1)
    net = Net()
    shard_eagerly(net, policy, RankPosition(Mesh(), 0, str), None, None, Ranks(0, 0, 1, (0,), has_peers=False))
    with pytest.raises(PolicyError, match="sharded already"):
        styled(policy, mesh, net=net)


def test_checks_table_of_styles_is_current():
    built_in = {name: style for name, style in STYLES.items() if style.__module__.startswith("msctx.")}
    assert {name: tuple(field.name for field in fields(style)) for name, style in built_in.items()} == STYLE_OPTIONS
