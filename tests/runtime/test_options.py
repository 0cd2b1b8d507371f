"""The option table against the installed MindSpore, in its Ascend dry run."""

import json

import pytest

from msctx.config.schema.options import OPTIONS
from msctx.config.tree import nested
from msctx.host.versions import mindspore_release
from tests.support import output_of, python, write_yaml

SAMPLES = {
    "true or false": True,
    "text": "file.json",
    "a positive size with its unit, such as 58GB": "4GB",
    "a list of whole numbers": [20, 35],
}
SPECIAL = {
    "context.save_graphs": 2,
    "context.gpu_config": {"conv_allow_tf32": True},
    "context.graph_kernel_flags": "--opt_level=1",
    "context.print_file_path": "print.data",
    "context.jit_config.infer_boost": "off",
    "context.ascend_config.ge_options": {"global": {"ge.opSelectImplmode": "high_precision"}},
    "context.ascend_config.topo_order": {"net": "bfs"},
    "parallel.parallel_mode": 1,
    "parallel.full_batch": False,
    "parallel.dataset_strategy": [[8, 1]],
    "parallel.comm_fusion": {"allreduce": {"mode": "size", "config": 32}},
    "parallel.parallel_optimizer_config.optimizer_level": "level2",
    "parallel.parameter_broadcast": False,
    "parallel.dump_local_norm_path": "norms",
}
DRY_RUN = {"MS_SIMULATION_LEVEL": "0", "RANK_SIZE": "8", "RANK_ID": "3"}


def sample(option):
    first = option.kind.spellings[0] if option.kind.spellings else 1
    return SPECIAL.get(option.key, SAMPLES.get(option.kind.expects, first))


def is_in_release(option):
    return option.removed_in is None or mindspore_release() < option.removed_in


def test_mindspore_takes_every_option(tmp_path, dry_run_env):
    values = {key: sample(option) for key, option in OPTIONS.items() if option.via and is_in_release(option)}
    write_yaml(tmp_path / "all.yaml", nested({**values, "use_parallel": True}))
    (tmp_path / "file.json").write_text("{}")
    code = """
import json, msctx, mindspore as ms
from mindspore.parallel._auto_parallel_context import _set_auto_parallel_context_func_map as parallel
msctx.build_context("all.yaml")
state = [ms.get_auto_parallel_context(name) for name in ("device_num", "dataset_strategy")]
print("RESULT", json.dumps([state, [*parallel], [*ms.context._Context.setters]]))
"""
    result = python("-c", code, env=dry_run_env | DRY_RUN, cwd=tmp_path)
    assert result.returncode == 0, output_of(result)
    state, parallel, context = json.loads(result.stdout.split("RESULT")[1].splitlines()[0])
    assert state == [8, [[8, 1]]]
    known = {".".join(key.split(".")[:2]) for key in OPTIONS}
    assert {*(f"parallel.{name}" for name in parallel), *(f"context.{name}" for name in context)} <= known


@pytest.mark.parametrize("option", [row for row in OPTIONS.values() if not is_in_release(row)], ids=lambda row: row.key)
def test_an_option_of_an_earlier_release_is_really_gone(option):
    result = python("-c", f"import mindspore; mindspore.set_context({option.key.partition('.')[2]}={sample(option)!r})")
    assert "is not recognized" in result.stderr or "has been removed" in result.stderr
