import pytest

from tests.run.resume.folders import DP, MP
from tests.support import small_job, write_yaml

SETTINGS = {
    "output_dir": "output",
    "callbacks": [{"type": "CheckpointMonitor", "prefix": "job", "checkpoint_format": "safetensors"}],
    DP: 4,
    MP: 2,
    "parallel_config.pipeline_stage": 1,
    "parallel_config.micro_batch_num": 1,
    "runner_config.batch_size": 1,
    "runner_config.gradient_accumulation_steps": 4,
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    return write_yaml(tmp_path / "job.yaml", small_job("dense", SETTINGS))
