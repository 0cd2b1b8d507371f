"""One rank: mindone's Qwen2.5-VL, with its language model split and its vision tower not, beside the whole one."""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

import msctx
from msctx.sharding.axis import is_simulated
from msctx.sharding.placement import placement_of


def masked_scatter(x, mask, source):
    places = ms.Tensor(np.maximum(mask.asnumpy().cumsum() - 1, 0))
    return ops.where(mask, ops.gather(source.reshape(-1), places, 0).reshape(x.shape), x)


def split(x, lengths, dim=0):
    """On the CPU, the gradient of `mint.split` by a list gives each part that of the first."""
    return [ops.gather(x, ms.Tensor(each), dim) for each in np.split(np.arange(x.shape[dim]), np.cumsum(lengths)[:-1])]


def install_more_kernels():
    """This model uses a few more functions that have no kernel on the CPU."""
    ms.Tensor.repeat = lambda x, *times: ops.tile(x, times)
    ms.Tensor.masked_scatter = masked_scatter
    mint.split = split
    mint.argsort = lambda x: ms.Tensor(np.argsort(x.asnumpy()))
    mint.unique_consecutive = lambda x: ms.Tensor(np.unique(x.asnumpy()))  # these are sorted
    mint.repeat_interleave = lambda x, times: ms.Tensor(np.repeat(x.asnumpy(), times.asnumpy()))


ctx = msctx.build_context()
if not is_simulated():
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import cpu_kernels

    cpu_kernels.install()
    install_more_kernels()

IMAGES, PATCHES, IMAGE_TOKEN, VISION_START = 2, 16, 60, 61
PIXELS = ms.Tensor(np.random.default_rng(0).normal(size=(IMAGES * PATCHES, 3 * 2 * 2 * 2)), ms.float32)
GRIDS = ms.Tensor([[1, 4, 4]] * IMAGES)
TOKENS = ms.Tensor([[5 + n, VISION_START, *[IMAGE_TOKEN] * 4, 7, 9 + n] for n in range(IMAGES)])
PLACES = ms.Tensor(
    [[[0, 1, *(2 + each for each in offsets), 4, 5]] * IMAGES for offsets in ([0] * 4, [0, 0, 1, 1], [0, 1] * 2)]
)


class ByImage(nn.Cell):
    """The tower takes all images' patches as one list. Images of one size can be given as a batch instead."""

    def __init__(self, tower):
        super().__init__(auto_prefix=False)
        self.tower = tower
        self.batches = []

    def construct(self, images, grids):
        self.batches.append(images.shape[0])
        features = self.tower(images.reshape(-1, images.shape[-1]), grid_thw=grids)
        return features.reshape(images.shape[0], -1, features.shape[-1])


def made():
    from mindone.transformers import Qwen2_5_VLForConditionalGeneration
    from transformers import Qwen2_5_VLConfig

    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 4, "fullatt_block_indexes": [1]}
    tokens = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": VISION_START, "video_token_id": 62}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens, attn_implementation="eager")
    net, chance = Qwen2_5_VLForConditionalGeneration(config).set_train(False), np.random.default_rng(1)
    for each in net.trainable_params():
        each.set_data(ms.Tensor(chance.normal(each.ndim == 1, 0.2, each.shape), each.dtype))
    return net


def results(net):
    def loss_of():
        logits = net(TOKENS, position_ids=PLACES, pixel_values=PIXELS, image_grid_thw=GRIDS, use_cache=False)[0]
        return (logits * ms.Tensor(np.random.default_rng(2).normal(size=logits.shape), ms.float32)).sum(), logits

    (_, logits), gradients = ms.value_and_grad(loss_of, None, net.trainable_params(), has_aux=True)()
    whole = [placement_of(each).joined(part) for each, part in zip(net.trainable_params(), gradients, strict=True)]
    return [each.asnumpy() for each in (logits, *whole)]


def compare(by_image):
    net = made()
    tower = ByImage(net.model.visual) if by_image else net.model.visual
    ctx.shard(tower, msctx.Policy(model_parallel=1))
    ctx.shard(net.model.language_model)
    ctx.shard(net.lm_head, msctx.Policy(model_parallel=1))
    if by_image:
        net.model.get_image_features = lambda pixels, grids: [
            tower(pixels.reshape(IMAGES, PATCHES, -1), grids).flatten(0, 1)
        ]
    gaps = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(results(net), expected, strict=True)]
    return {"gap": float(np.max(gaps)), "images": tower.batches[-1] if by_image else IMAGES}


expected = results(made())
report = {"as it is": compare(by_image=False), "by image": compare(by_image=True)}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
