"""What the CPU needs beyond the operators of a rehearsal's forward pass, for MindFormers' trainer to take steps."""

import mindspore as ms
import numpy as np
from mindspore.communication import comm_func

from msctx.rehearsal.numbers import operators


def overflow_status(_cell, _status, gradients):
    return ms.Tensor(any(not np.isfinite(each.asnumpy()).all() for each in gradients))


def barrier(*_, **__):
    ms.ops.AllReduce()(ms.ops.ones(1)).asnumpy()


def install():
    operators.install()
    comm_func.barrier = barrier
    ms.nn.TrainOneStepWithLossScaleCell.get_overflow_status = overflow_status
    train = ms.Model.train

    def train_eagerly(*args, **kwargs):
        operators.run_eagerly()
        return train(*args, **kwargs)

    ms.Model.train = train_eagerly
