"""A rehearsal changes nothing that the job owns."""

import os
import shutil

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from msctx.config.paths import owned_paths
from msctx.rehearsal.guard import guard_variables, refused_paths
from tests.support import SHARED, needs_mindformers, needs_shared, python, rehearse, write_yaml

CHANGES = [
    *(f"open(path, {mode!r}).write('x')" for mode in ("w", "a", "r+")),
    *("os.remove(path)", "os.truncate(path, 0)", "os.chmod(path, 0)", "os.rename(path, 'moved')"),
    *("os.replace('spare', path)", "shutil.copy('spare', path)", "shutil.rmtree(folder)", "os.rename(folder, 'moved')"),
    *("os.mkdir(folder + '/new')", "os.symlink('spare', folder + '/new')", "os.link('spare', folder + '/new')"),
    *("subprocess.run(['rm', '-r', folder], check=True)", "subprocess.run(['tee', path], check=True, input=b'x')"),
    "os.symlink(path, 'alias'); open('alias', 'w')",
    "os.chdir(folder); open('../' + os.path.basename(os.getcwd()) + '/new', 'w')",
]


def contents(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) for path in paths
    }


@settings(max_examples=60)
@given(st.sampled_from(CHANGES), st.sampled_from(["out/strategy", "weights", "out/linked", "data/corpus", "mine"]))
def test_every_change_under_the_jobs_paths_is_refused_and_others_work(tmp_path_factory, change, folder):
    assume((change, folder) != ("shutil.rmtree(folder)", "out/linked"))  # Python itself refuses that
    root = tmp_path_factory.mktemp("guard")
    for name in ("out/strategy", "weights", "scratch", "data/corpus", "mine", "out/rehearsal"):
        (root / name).mkdir(parents=True)
        (root / name / "file").write_text("precious")
    (root / "out/linked").symlink_to("../scratch")
    (root / "spare").touch()
    tree = {
        "output_dir": f"{root}/out",
        "load_checkpoint": f"{root}/weights",
        "data_path": ["1", f"{root}/data/corpus"],
    }
    env = guard_variables(owned_paths(tree), os.environ) | {"MSCTX_REHEARSAL": str(root / "out/rehearsal")}
    owned = [root / name for name in ("out/strategy", "weights", "scratch", "data")]
    before = contents(*owned)
    code = f"import os, shutil, subprocess; folder = {folder!r}; path = folder + '/file'; {change}"
    result = python("-S", "-c", code, env=env, cwd=root)
    assert contents(*owned) == before
    assert bool(result.returncode) == bool(refused_paths(root / "out/rehearsal")) == (folder != "mine")


def test_an_unforeseen_write_from_cpp_fails_the_rank_by_name(tmp_path):
    (tmp_path / "own/strategy").mkdir(parents=True)
    write_yaml(tmp_path / "job.yaml", {"use_parallel": True, "parallel_config": {"data_parallel": 8}})
    (tmp_path / "train.py").write_text(
        "import msctx, mindspore as ms\n"
        "msctx.build_context('job.yaml', overrides={'output_dir': 'own'})\n"
        "ms.set_auto_parallel_context(strategy_ckpt_save_file='own/strategy/plan.ckpt')\n"
        "ms.nn.Dense(8, 8)(ms.Tensor([[1.0] * 8] * 8))\n"
    )
    (rank,) = rehearse(tmp_path, "job.yaml", "--output", f"../{tmp_path.name}/up", "--", "train.py")
    assert f"it tried to change {tmp_path}/own/strategy/plan.ckpt" in rank["error"]
    assert os.listdir(tmp_path / "own/strategy") == []


@needs_shared
@needs_mindformers
def test_mindformers_own_script_leaves_strategies_checkpoints_and_data_alone(tmp_path):
    python(SHARED / "tools/make_corpus.py", tmp_path / "data", check=True)
    config = shutil.copy(SHARED / "slips/clean.yaml", tmp_path)
    for name in ("strategy/ckpt_strategy_rank_0.ckpt", "unified_checkpoint/weights.safetensors"):
        (tmp_path / "output" / name).parent.mkdir(parents=True)
        (tmp_path / "output" / name).write_text("precious")
    (tmp_path / "weights").mkdir()
    save = "import numpy, safetensors.numpy as file; file.save_file({'x': numpy.ones(1)}, 'model.safetensors')"
    python("-c", save, cwd=tmp_path / "weights", check=True)
    owned = [tmp_path / name for name in ("output", "data", "weights")]
    before = contents(*owned)
    script = (SHARED / "mindformers-configs/r1.9.0/run_mindformer.py", "--config", config)
    (plain,) = rehearse(tmp_path, config, "--", *script)
    (resharding,) = rehearse(tmp_path, config, "--", *script, "--auto_trans_ckpt", True, "--load_checkpoint", "weights")
    assert contents(*owned) == before
    assert plain["passed"], plain
    assert "tried to change" not in str(resharding["error"])
    assert resharding["graphs"]
