"""MindSpore is set up once in a process, so each case has a process of its own."""

import os
import textwrap

import pytest

from tests.support import output_of, python

PRELUDE = """
import os, sys, pytest, msctx
CPU = {"context": {"device_target": "CPU"}}
"""


def passes(code, tmp_path, **env):
    result = python("-c", PRELUDE + textwrap.dedent(code), env=env, cwd=tmp_path)
    assert result.returncode == 0, output_of(result)
    return result


def test_refusals_come_before_any_side_effect(tmp_path):
    code = """
        with pytest.raises(msctx.SetupError, match="no launcher"):
            msctx.build_context({**CPU, "use_parallel": True})
        with pytest.raises(msctx.SetupError, match="has no config"):
            msctx.build_context()
        os.environ.update(MS_ROLE="MS_WORKER", MS_WORKER_NUM="2", RANK_ID="1")
        with pytest.raises(msctx.ConfigError) as caught:
            parallel = {"strategy_ckpt_load_file": "absent.ckpt", "search_mode": "luck"}
            msctx.build_context({**CPU, "use_parallel": True, "parallel": parallel})
        assert [each.code for each in caught.value.diagnostics] == ["bad-value", "missing-file"]
        assert "mindspore" not in sys.modules and not os.listdir()
    """
    passes(code, tmp_path)


def test_one_process_through_its_life(tmp_path):
    code = """
        with pytest.raises(msctx.SetupError, match="finds no Ascend") as caught:
            msctx.build_context({})
        assert caught.value.__cause__
        config = {"context": {"device_target": "cpu"}, "mine": [1]}
        ctx = msctx.build_context(config)
        assert config == {"context": {"device_target": "cpu"}, "mine": [1], "local_rank": 0, "device_num": 1}
        assert msctx.build_context(config) is ctx
        with pytest.raises(msctx.SetupError, match="`context.mode` was 0, now 1"):
            msctx.build_context(CPU, overrides={"context.mode": 1})
    """
    passes(code, tmp_path)


def test_a_scripts_own_objects_are_configs_and_may_change_where_nothing_was_applied(tmp_path):
    code = """
        from argparse import Namespace
        from dataclasses import make_dataclass
        from importlib.metadata import version
        from pathlib import Path
        import numpy as np
        Device = make_dataclass("Device", ["device_target", "mode"])
        def flags(**more):
            return Namespace(context=Device("CPU", np.int64(1)), output_dir=Path("out"), **more)
        with pytest.raises(msctx.ConfigError, match="`ms_mode` at the top level .* `context.mode`"):
            msctx.build_context(flags(ms_mode=0))
        with pytest.raises(msctx.ConfigError, match="`distribute` at the top level .* `use_parallel`"):
            msctx.build_context(flags(distribute=True))
        ctx = msctx.build_context(flags(seed=np.int64(3), lr=np.float32(0.5), mode="train", ms_mode=1))
        import mindspore as ms
        assert (ms.get_seed(), ms.get_context("mode"), ctx.output_dir) == (3, 1, os.path.abspath("out"))
        assert msctx.build_context(flags(seed=3, lr=0.25, msctx={"sharding": {"state": "zero2"}})) is ctx
        assert (ctx.config["lr"], ctx.plan.job.own.sharding.value["state"]) == (0.25, "zero2")
        with pytest.raises(msctx.SetupError, match="`seed` was 3, now 4"):
            msctx.build_context(flags(seed=4))
        assert msctx.__version__ == version("msctx")
    """
    passes(code, tmp_path)


def test_threads_that_build_at_once_get_one_context(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            assert len(set(pool.map(msctx.build_context, [CPU] * 4))) == 1
    """
    passes(code, tmp_path)


def test_a_runtime_that_has_started_is_refused(tmp_path):
    code = """
        import mindspore as ms
        (ms.ops.ones(2) + 1).asnumpy()
        with pytest.raises(msctx.SetupError, match="has started already"):
            msctx.build_context(CPU)
    """
    passes(code, tmp_path)


def test_graphs_and_dumps_are_written(tmp_path):
    code = """
        assert msctx.init_context(False, {"device_target": "CPU", "save_graphs": True, "enable_dump": True}) == (0, 1)
        import mindspore as ms
        ms.nn.Dense(2, 2)(ms.ops.ones((1, 2))).asnumpy()
    """
    passes(code, tmp_path)
    assert list(tmp_path.glob("output/debug/graphs_info/**/*.ir"))
    assert list(tmp_path.glob("output/debug/dump_info/rank_0/**/*"))


def test_a_folder_that_mindspore_cannot_dump_to_is_refused_first(tmp_path):
    code = """
        config = {"context": {"device_target": "CPU", "enable_dump": True}}
        assert msctx.check(config).ok  # the job may run in another folder
        with pytest.raises(msctx.ConfigError, match="dump-path"):
            msctx.build_context(config)
        msctx.build_context(config, overrides={"msctx.ignore": ["dump-path"]})
        import mindspore as ms
        with pytest.raises(RuntimeError, match="Dump path only support"):
            ms.ops.ones(2).asnumpy()
    """
    (tmp_path / "qwen2.5").mkdir()
    passes(code, tmp_path / "qwen2.5")


def test_binding_on_its_own_moves_old_threads_and_needs_no_mindspore(tmp_path):
    code = """
        import threading
        from msctx.runtime.kernel import thread_masks
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        allowed = os.sched_getaffinity(0)
        binding = msctx.cpu_affinity(9, 16)
        assert binding.cpus_bound and set(binding.cpus) < allowed or len(allowed) == 1
        assert list(thread_masks().values()) == [set(binding.cpus)] * 2
        assert binding.memory_bound == bool(binding.nodes)
        assert msctx.cpu_affinity(9, 16) == binding and "mindspore" not in sys.modules
    """
    passes(code, tmp_path)


def test_denied_binding_warns_and_fails_on_request(tmp_path):
    code = """
        beyond = {"context.affinity_cpu_list": {"device0": ["1000"]}}
        with pytest.raises(msctx.SetupError, match="CPUs not bound"):
            msctx.build_context(CPU, overrides={**beyond, "msctx.bind_cpus": "required"})
        assert not msctx.build_context(CPU, overrides=beyond).binding.cpus_bound
    """
    assert "CPUs not bound (CPUs 1000: Invalid argument)" in passes(code, tmp_path).stderr


def test_affinity_config_is_honoured_and_mindspores_one_call_is_spent(tmp_path):
    code = """
        cpu = max(os.sched_getaffinity(0))
        entry = {"affinity_cpu_list": [str(cpu)], "module_to_cpu_dict": {"main": [0]}}
        ctx = msctx.build_context(CPU, overrides={"context.affinity_config": {"device_0": entry}})
        assert ctx.binding.cpus == (cpu,) and os.sched_getaffinity(0) == {cpu}
        import mindspore
        if not mindspore._c_expression.RuntimeConf.get_instance().is_thread_bind_core_configured():
            assert not os.path.exists("/sys/fs/cgroup/cpuset/cpuset.cpus")  # MindSpore gives up on cgroup v2
    """
    passes(code, tmp_path)


def test_what_msrun_has_bound_is_left_alone(tmp_path):
    code = "binding = msctx.cpu_affinity(0, 2); print(binding.by, len(binding.cpus))"
    assert passes(code, tmp_path, MSRUN_CPU_LIST="[0]").stdout == f"msrun {len(os.sched_getaffinity(0))}\n"


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_outside_the_job_is_refused(rank):
    import msctx

    with pytest.raises(ValueError, match="expected 0 to 1"):
        msctx.cpu_affinity(rank, 2)
