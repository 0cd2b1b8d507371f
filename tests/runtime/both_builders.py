"""Set each config up with both builders, each in a forked dry run, and write the states to states.jsonl."""

import json
import os
import sys
from collections import ChainMap

import mindformers
import mindspore as ms
from mindformers.core import context as mindformers_context
from mindspore._c_expression import AscendOpPrecisionConf, MSContext, ms_ctx_param
from mindspore.parallel._auto_parallel_context import _get_all_auto_parallel_context
from mindspore.parallel._cost_model_context import cost_model_context

import msctx
from msctx.dialects import make_job

ASKED = ("run_mode", "use_legacy", "device_target", "max_device_memory", "dataset_broadcast_opt_level", "seed")
ASKED += ("train_precision_sync", "infer_precision_sync", "postprocess_use_numpy", "mode")


def state_after(build, path):
    config = mindformers.MindFormerConfig(path)
    config.output_dir = "./output"
    if (config.context.ascend_config or {}).get("parallel_speed_up_json_path"):
        config.context.ascend_config.parallel_speed_up_json_path = "speed_up.json"
    before = dict(os.environ)
    build(config)
    state = {
        f"context.{name}": MSContext.get_instance().get_param(key)
        for name, key in ms_ctx_param.__members__.items()
        if name[0] != "_"
    }
    state |= {f"parallel.{name}": value for name, value in ChainMap(*_get_all_auto_parallel_context()).items()}
    state |= {
        f"algorithm.{name}": ms.parallel.get_algo_parameters(name)
        for name in ("fully_use_devices", "elementwise_op_strategy_follow")
    }
    state |= {f"env.{name}": value for name, value in os.environ.items() if before.get(name) != value}
    state |= {f"mindformers.{name}": mindformers_context.get_context(name) for name in ASKED}
    state |= {"legacy": mindformers_context.is_legacy_model(), "subgraphs": cost_model_context().get_multi_subgraphs()}
    # MindSpore keeps what its newer call sets apart from the context, and reads it first.
    state["context.precision_mode"] = (
        AscendOpPrecisionConf.get_instance().precision_mode() or state["context.precision_mode"]
    )
    return state | {"config": config, "jit": ms.context.get_jit_config()}


with open("speed_up.json", "w") as file:
    json.dump({"dataset_broadcast_opt_level": 3}, file)
for path in sys.argv[1:]:
    size = make_job(msctx.load_config(path)).world_size
    for name, build in (("mindformers", mindformers.build_context), ("msctx", msctx.build_context)):
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        os.environ.update(RANK_SIZE=str(size), RANK_ID=str(size - 1))
        try:
            state = state_after(build, path)
        except Exception as error:
            state = {"error": f"{type(error).__name__}: {error}"}
        with open("states.jsonl", "a") as file:
            print(json.dumps([path, name, state], default=str), file=file)
        os._exit(0)
