import pytest

from msctx import load_config
from msctx.dialects import make_job
from msctx.host.process import detect_process
from msctx.runtime.plan import make_plan

WORKER = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "16", "RANK_ID": "11", "DEVICE_ID": "3"}


def plan(settings, **environ):
    process = detect_process(environ)
    config = load_config({"output_dir": "/out", "use_parallel": "MS_ROLE" in environ}, settings)
    return make_plan(make_job(config, process.world_size), process, environ)


def calls(plan):
    return [step.call.rpartition(".")[2] for step in plan.steps]


def test_device_and_memory_come_before_communication_and_parallel_settings_after():
    assert calls(plan({}, **WORKER)) == [
        *("set_device", "set_context", "set_memory", "init", "compare_ranks", "makedirs"),
        *("reset_auto_parallel_context", "set_auto_parallel_context", "set_algo_parameters", "_set_multi_subgraphs"),
    ]


def test_the_scheduler_binds_nothing_and_writes_nothing():
    settings = {"context.enable_dump": True, "context.save_graphs": True, "msctx.bind_cpus": True}
    assert calls(plan(settings, **WORKER | {"MS_ROLE": "MS_SCHED"})) == [
        "set_device",
        "set_context",
        "set_memory",
        "init",
    ]


@pytest.mark.parametrize(
    ("settings", "averages"),
    [
        ({}, True),
        ({"parallel.gradients_mean": False}, False),
        ({"parallel.parallel_mode": "SEMI_AUTO_PARALLEL"}, None),
        ({"model.model_config.type": "LlamaConfig"}, None),
    ],
)
def test_data_parallelism_averages_for_a_network_of_ones_own(settings, averages):
    assert plan(settings, **WORKER).auto_parallel.get("gradients_mean") is averages


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"use_parallel": None}, 16),
        ({"use_parallel": False}, 1),
        ({"use_parallel": None, "model.model_config.type": "LlamaConfig"}, 1),
    ],
)
def test_a_script_joins_the_launchers_ranks_unless_it_says_otherwise(settings, ranks):
    result = plan(settings, **WORKER)
    assert (result.job.mesh.size, "init" in calls(result)) == (ranks, ranks > 1)


def test_device_ids():
    assert "device_id" not in plan({"context.device_id": 0}, **WORKER).context
    assert plan({"context.device_id": 2}).context["device_id"] == 2
    disagreeing = plan({"context.device_id": 2}, DEVICE_ID="5")
    assert (disagreeing.context["device_id"], disagreeing.notes[0].code) == (5, "device-id")


@pytest.mark.parametrize(("mode", "follows", "full"), [(0, True, False), (1, True, True), (2, False, True)])
def test_what_follows_from_the_parallel_mode(mode, follows, full):
    result = plan({"parallel.parallel_mode": mode, "parallel.full_batch": True}, **WORKER)
    assert result.steps[-2].kwargs == {"elementwise_op_strategy_follow": follows, "fully_use_devices": follows}
    assert result.auto_parallel["full_batch"] is full


def test_stages_and_dataset_strategy():
    settings = {"parallel.parallel_mode": 1, "parallel_config.pipeline_stage": 2, "parallel.dataset_strategy": [[8, 1]]}
    arguments = plan(settings, **WORKER).steps[-3].kwargs
    assert (arguments["pipeline_stages"], arguments["device_num"], arguments["dataset_strategy"]) == (2, 16, ((8, 1),))


@pytest.mark.parametrize("spelling", ["strategy_ckpt_{}_file", "strategy_ckpt_config.{}_file"])
def test_each_rank_saves_its_own_strategy_file(spelling):
    settings = {
        f"parallel.{spelling.format('save')}": "elsewhere/plan.ckpt",
        f"parallel.{spelling.format('load')}": "in.ckpt",
    }
    values = plan(settings, **WORKER).auto_parallel
    assert values["strategy_ckpt_save_file"] == "/out/strategy/plan_rank_11.ckpt"
    assert values["strategy_ckpt_load_file"] == "in.ckpt"


def test_debug_output_goes_under_the_output_folder():
    switches = {"context.save_graphs": True, "context.enable_dump": True}
    own = switches | {"context.save_graphs_path": "g", "context.save_dump_path": "d"}
    for result, paths in (
        (plan(switches), ("/out/debug/graphs_info", "/out/debug/dump_info")),
        (plan(own, MA_JOB_DIR="/job"), ("/out/debug/graphs_info", "/out/debug/dump_info")),
        (plan(own), ("g", "d")),
    ):
        assert (result.context["save_graphs_path"], result.context["save_dump_path"]) == paths


def test_binding_goes_by_local_rank_and_only_when_asked():
    assert plan({}, **WORKER, CPU_AFFINITY="True").steps[0].args == (3, 8)
    assert "bind_rank" in calls(plan({"context.affinity_cpu_list": {"device0": ["0"]}}))
    assert "bind_rank" not in calls(plan({"msctx.bind_cpus": "off"}, CPU_AFFINITY="1"))
    assert "bind_rank" not in calls(plan({"context.affinity_cpu_list": "None"}))


def test_an_ignored_unknown_key_is_left_to_mindspore():
    assert plan({"msctx.ignore": "unknown-key", "parallel.brand_new": 1}, **WORKER).steps[-3].kwargs["brand_new"] == 1
