"""mindone's and mindcv's models, sharded and whole. mindone takes most of a minute to import, so all are slow."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from tests.sharding.cluster import reports_of
from tests.support import ROOT, msctx, output_of, rehearse, reports, write_yaml

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("mindone"), reason="no mindone")]

REFUSALS = {
    "llama_nine_heads": "the number of heads is 9, which does not divide by 2",
    "llama_nine_heads_by_policy": "q_proj: 9 heads do not divide by 2",
    "phi3_not_fused": "model.layers.1.mlp, which holds model.layers.1.mlp.gate_up_proj (column)",
    "gpt2_without_a_policy": "nothing says how to split GPT2LMHeadModel",
    "vit_as_it_is": "blocks.0.attn, which holds blocks.0.attn.qkv (column)",
}
LANGUAGE = ("llama", "llama_one_kv_head", "qwen2", "qwen3", "phi3", "phi3_fused", "gpt2", "vit")


@pytest.mark.parametrize(
    ("degrees", "cases"),
    [
        ({"mp": 2}, (*LANGUAGE, *REFUSALS)),
        ({"mp": 2}, ("autoencoder", "video_autoencoder", "hunyuan_video", "wan")),
        ({"cp": 2}, ("llama_sequence", "wan", "wan_attention", "wan_per_token")),
        ({"mp": 2, "cp": 2}, ("wan",)),
        ({"dp": 2, "cp": 2}, ("wan_zero3",)),
    ],
    ids=["language", "video", "sequence", "both", "zero3"],
)
def test_outputs_and_gradients_are_those_of_the_whole_model(tmp_path, degrees, cases):
    for rank in reports_of(tmp_path, "models_rank.py", *cases, **degrees, timeout=900):
        for name, result in rank.items():
            if name in REFUSALS:
                assert REFUSALS[name] in result["refused"]
            else:
                assert max(result["output"], result["gradient"]) < 1e-4, name
                assert result["share"] < 0.9 or degrees == {"cp": 2}, name
                assert result["splits_tokens"] == ("cp" in degrees or name == "hunyuan_video"), name


def test_two_ranks_sample_the_tokens_that_one_does(tmp_path):
    options = {"settings": ["seed=7"], "timeout": 900}
    (one,), two = (reports_of(tmp_path, "models_rank.py", "sampled_by_smollm2", mp=mp, **options) for mp in (1, 2))
    assert two == [one, one]
    assert "Paris" in one["sampled_by_smollm2"]


def test_untouched_models_run_in_the_ascend_dry_run(tmp_path):
    degrees = {"data_parallel": 2, "model_parallel": 2, "context_parallel": 2}
    job = {"use_parallel": True, "context": {"mode": 1}, "parallel_config": degrees}
    path = write_yaml(tmp_path / "job.yaml", job | {"parallel": {"parallel_mode": "STAND_ALONE"}})
    cases = ("llama", "gpt2", "autoencoder", "video_autoencoder", "hunyuan_video", "wan_zero3")
    (rank,) = rehearse(tmp_path, path, "--memory", "--", Path(__file__).with_name("models_rank.py"), *cases)
    assert rank["passed"], rank
    assert reports(tmp_path) == [{name: {"shapes": True} for name in cases}]


def test_the_video_pipeline_saves_what_one_rank_does(tmp_path):
    videos = []
    for mp in (1, 2):
        flags = ("--set", f"parallel_config.model_parallel={mp}", "--set", f"output_dir=on_{mp}")
        script = ROOT / "examples/video_pipeline.py"
        result = msctx("launch", ROOT / "configs/cpu_video.yaml", *flags, "--", script, cwd=tmp_path, timeout=900)
        assert result.returncode == 0, output_of(result)
        videos.append(np.load(tmp_path / f"on_{mp}/video.npy"))
    assert "dp 1 x mp 1 x cp 2" in result.stdout
    assert videos[0].std() > 0.01
    np.testing.assert_allclose(*videos, atol=1e-3)


def test_qwen_vl_has_the_whole_models_logits_and_gradients(tmp_path):
    for rank in reports_of(tmp_path, "qwen_vl_rank.py", mp=2, timeout=900):
        assert max(each["gap"] for each in rank.values()) < 1e-4
        assert rank["by image"]["images"] == 1
