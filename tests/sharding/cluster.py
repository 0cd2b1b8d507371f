"""Runs a script of this folder on a real CPU cluster."""

from pathlib import Path

from tests.support import ROOT, msctx, output_of, reports

# Idle threads spin, and would take the cores from the other ranks.
_FEW_THREADS = ("context.runtime_num_threads=1", "context.inter_op_parallel_num=1")


def launch(folder, script, *arguments, dp=1, mp=1, cp=1, settings=(), jit=False, blocking=True, env=(), **options):
    """With `blocking`, MindSpore's three queue threads do not spin, and a step takes a tenth of the time."""
    settings = (f"context.pynative_synchronize={blocking}", *settings)
    degrees = f"parallel_config={{data_parallel: {dp}, model_parallel: {mp}, context_parallel: {cp}}}"
    flags = [word for setting in (degrees, *_FEW_THREADS, *settings) for word in ("--set", setting)]
    command = (ROOT / "configs/cpu_sharded.yaml", *flags, "--", Path(__file__).parent / script, *arguments)
    # MindSpore's optimizers would each take seconds to compile.
    env = {"MS_JIT": str(int(jit)), "OMP_NUM_THREADS": "1", **dict(env)}
    return msctx("launch", *command, cwd=folder, env=env, **options)


def reports_of(folder, script, *arguments, dp=1, mp=1, cp=1, **options):
    for path in folder.glob("report_*.json"):
        path.unlink()
    result = launch(folder, script, *arguments, dp=dp, mp=mp, cp=cp, **options)
    # Ranks that leave a crowded host together can hit a race in MindSpore's shutdown; the reports are whole by then.
    lost_the_race = "after its script had finished: it was killed by SIGSEGV" in result.stderr
    assert result.returncode == 0 or lost_the_race, output_of(result)
    ranks = reports(folder)
    assert len(ranks) == dp * mp * cp
    return ranks
