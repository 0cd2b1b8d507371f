"""What the CPU needs beyond the operators of a rehearsal's forward pass, for MindFormers' trainer to take steps."""

import mindspore as ms
import numpy as np

from msctx.rehearsal.numbers import operators


def overflow_status(_cell, _status, gradients):
    return ms.Tensor(any(not np.isfinite(each.asnumpy()).all() for each in gradients))


def install():
    operators.install()
    ms.nn.TrainOneStepWithLossScaleCell.get_overflow_status = overflow_status
    train = ms.Model.train

    def train_eagerly(*args, **kwargs):
        operators.run_eagerly()
        return train(*args, **kwargs)

    ms.Model.train = train_eagerly
