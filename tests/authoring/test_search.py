import pytest
import yaml

import msctx
from msctx.authoring.search.ranking import rank, smallest_cluster
from msctx.authoring.search.space import Space
from msctx.config.writing import write_config
from msctx.dialects import make_job
from msctx.rules.topics import examples as keys
from msctx.system.outputs import OutputFile
from tests.support import MODEL, REFERENCES, ROOT, SHARED, needs_shared


def space(base, memory, batch=32, **held):
    overrides = {"context.max_device_memory": memory, f"{MODEL}.num_hidden_layers": 6, **held}
    return Space.of(make_job(msctx.load_config(REFERENCES / f"{base}.yaml", overrides)), batch, held)


@pytest.mark.parametrize(
    ("base", "memory", "world_size"), [("dense", "58GB", 4), ("dense", "3GB", 8), ("latent", "5GB", 8)]
)
def test_pruning_loses_nothing(base, memory, world_size):
    pruned, everything = (rank(space(base, memory), world_size, 5, prune=prune) for prune in (True, False))
    assert len(pruned.candidates) == 5
    assert [each.settings for each in pruned.candidates] == [each.settings for each in everything.candidates]


@pytest.mark.parametrize("base", ["dense", "moe", "latent", "legacy"])
def test_candidates_pass_check_fit_keep_the_batch_and_come_in_order(base):
    searched = space(base, "4GB")
    candidates = rank(searched, 16, 40).candidates
    for candidate in candidates:
        config = msctx.load_config(searched.job.config, candidate.settings)
        assert [each.code for each in msctx.check(config, world_size=16).diagnostics if each.severity != "note"] == []
        assert (make_job(config).global_batch, candidate.estimate.verdict) == (32, "fits")
    seconds = [candidate.estimate.time.total for candidate in candidates]
    assert seconds == pytest.approx(sorted(seconds))
    assert len({candidate.layout.mesh for candidate in candidates}) > 2


def test_anything_can_be_fixed():
    held = {keys.MP: 2, keys.PP: 2, keys.RECOMPUTE: True, keys.SHARD_OPTIMIZER: False, keys.MICRO_BATCHES: 4}
    candidates = rank(space("dense", "58GB", **held), 8, 99).candidates
    assert candidates
    assert all(held.items() <= candidate.settings.items() for candidate in candidates)


def test_when_nothing_fits_the_nearest_miss_and_the_smallest_cluster_are_named():
    searched = space("dense", "2GB")
    ranking = rank(searched, 2, 1)
    assert (ranking.candidates, ranking.nearest_miss.estimate.needed_mib > 2048) == ([], True)
    size = smallest_cluster(searched, 2).job.world_size
    assert [smaller for smaller in range(1, size + 1) if rank(searched, smaller, 1).candidates] == [size]


def test_a_faster_layout_that_may_fit_is_listed_as_tight():
    pruned, everything = (rank(space("dense", "3GB"), 8, 5, prune=prune) for prune in (True, False))
    assert {each.estimate.verdict for each in pruned.tight} == {"tight"}
    assert pruned.tight[-1].estimate.time.total < min(each.estimate.time.total for each in pruned.candidates)
    assert [each.settings for each in pruned.tight] == [each.settings for each in everything.tight]


def test_an_alias_between_two_degrees_is_untied(tmp_path):
    (tmp_path / "in.yaml").write_text("parallel_config:\r\n  data_parallel: &n 2\r\n  model_parallel: *n\r\n")
    write_config(
        tmp_path / "in.yaml", OutputFile(tmp_path / "out.yaml", "--write", force=True), {keys.MP: 2, keys.DP: 4}
    )
    assert (
        tmp_path / "out.yaml"
    ).read_bytes() == b"parallel_config:\r\n  data_parallel: &n 4\r\n  model_parallel: 2\r\n"


def test_a_config_written_elsewhere_still_finds_its_base(tmp_path):
    write_config(
        ROOT / "configs/ascend_64.yaml",
        OutputFile(tmp_path / "out.yaml", "--write", force=True),
        {keys.DP: 4, "runner_config.batch_size": 2},
    )
    assert make_job(msctx.load_config(tmp_path / "out.yaml")).global_batch == 4 * 2 * 32


@needs_shared
def test_a_real_file_keeps_its_comments_anchors_and_dataset_strategy(tmp_path):
    source = SHARED / "mindformers-configs/r1.9.0/configs/qwen3/pretrain_qwen3_32b_4k.yaml"
    (best,) = rank(Space.of(make_job(msctx.load_config(source)), 256), 64, 1).candidates
    write_config(source, OutputFile(tmp_path / "out.yaml", "--write", force=True), best.settings)
    text = (tmp_path / "out.yaml").read_text()
    assert [text.count(mark) for mark in ("#", "*dp")] == [source.read_text().count(mark) for mark in ("#", "*dp")]
    assert yaml.safe_load(text)["parallel"]["dataset_strategy"] == [[best.layout.mesh.dp, 1]] * 4
    assert msctx.check(tmp_path / "out.yaml", world_size=64).ok
