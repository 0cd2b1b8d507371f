"""A vision tower, a projector and a language model, each with a layout of its own.

msctx launch configs/cpu_vision_language.yaml -- examples/vision_language.py
msctx search configs/cpu_vision_language.yaml --world-size 64 -- examples/vision_language.py --large
"""

import sys
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from transformer import BLOCK, Block

import msctx

VOCABULARY = 64
PATCH = 48


@dataclass(frozen=True)
class Sizes:
    vision_width: int = 16
    vision_layers: int = 1
    patches: int = 4
    width: int = 32
    layers: int = 2
    tokens: int = 4
    global_batch: int = 8


LARGE = Sizes(vision_width=1024, vision_layers=4, patches=1024, width=2048, layers=6, tokens=1024, global_batch=128)


class VisionTower(nn.Cell):
    def __init__(self, sizes):
        super().__init__()
        self.patches = nn.Dense(PATCH, sizes.vision_width)
        self.blocks = nn.CellList([Block(sizes.vision_width) for _ in range(sizes.vision_layers)])

    def construct(self, images):
        x = self.patches(images)
        for block in self.blocks:
            x = block(x, ops.zeros(1))
        return x


class LanguageModel(nn.Cell):
    def __init__(self, sizes):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, sizes.width)
        self.blocks = nn.CellList([Block(sizes.width) for _ in range(sizes.layers)])
        self.head = nn.Dense(sizes.width, VOCABULARY)

    def construct(self, prefix, tokens):
        x = ops.cat([prefix, self.embedding(tokens)], 1)
        mask = ms.Tensor(np.triu(np.full((x.shape[1],) * 2, -1e9, np.float32), 1))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x[:, prefix.shape[1] :])


class VisionLanguage(nn.Cell):
    def __init__(self, sizes):
        super().__init__()
        self.vision = VisionTower(sizes)
        self.projector = nn.Dense(sizes.vision_width, sizes.width)
        self.language = LanguageModel(sizes)

    def construct(self, images, tokens):
        """Returns the loss."""
        logits = self.language(self.projector(self.vision(images)), tokens)
        return ops.cross_entropy(logits.reshape(-1, VOCABULARY), ((tokens + 1) % VOCABULARY).reshape(-1))


def shard(ctx, model):
    """The config gives each network its degrees and its state. The styles belong to the code."""
    ctx.shard(model.vision, ctx.policy("vision") | BLOCK.under("blocks.*"))
    ctx.shard(model.projector, "projector")
    ctx.shard(model.language, ctx.policy("language") | BLOCK.under("blocks.*"))
    return model


def batch(step, sizes):
    generator = np.random.default_rng(step)
    images = generator.standard_normal((sizes.global_batch, sizes.patches, PATCH), np.float32)
    return images, generator.integers(0, VOCABULARY, (sizes.global_batch, sizes.tokens), np.int32)


if __name__ == "__main__":
    ctx = msctx.build_context()
    sizes = LARGE if "--large" in sys.argv else Sizes()
    model = shard(ctx, VisionLanguage(sizes))
    optimizer = nn.AdamWeightDecay(model.trainable_params(), 0.001)
    gradient = ms.value_and_grad(model, None, optimizer.parameters)
    for step in range(1, 11):
        loss, gradients = gradient(*(ms.Tensor(ctx.split_data(each)) for each in batch(step, sizes)))
        optimizer(gradients)
        if ctx.is_main_process:
            print(f"step {step}/10  loss {float(loss):.3f}")
