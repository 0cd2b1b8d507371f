"""MindFormers' own builder and trainer as rank 0 of a dry run, up to the first step. msctx plays no part.

    trainer_rank.py CONFIG WORLD_SIZE REPORT

It reports the values in each parameter, the model's config as it was built, and the first sample.
"""

import json
import os
import sys

path, world_size, report_path = sys.argv[1:]
os.environ.update(RANK_SIZE=world_size, RANK_ID="0", MS_SIMULATION_LEVEL="0")

from msctx.rehearsal.simulator import let_callback_threads_sleep, name_chip  # noqa: E402

name_chip("910B3")
let_callback_threads_sleep()

import numpy as np  # noqa: E402
from mindformers import MindFormerConfig, Trainer, build_context  # noqa: E402
from mindformers.generation.text_generator import GenerationMixin  # noqa: E402
from mindspore import Model  # noqa: E402

MOST_VALUES = 300


def values_of(parameter):
    values = np.unique(parameter.numpy().astype(np.float32))
    return values.tolist() if len(values) <= MOST_VALUES else "random"


def report(network, sample=None):
    configs = (getattr(cell, "transformer_config", None) for _, cell in network.cells_and_names())
    built = next(filter(None, configs), network.config)
    parameters = {name: values_of(each) for name, each in network.parameters_and_names()}
    trainable = [each.name for each in network.trainable_params()]
    starts = {name: each.numpy().flat[:8].astype(np.float32).tolist() for name, each in network.parameters_and_names()}
    found = {
        "parameters": parameters,
        "starts": starts,
        "size": sum(each.size for each in network.get_parameters()),
        "trainable": trainable,
        "model": vars(built),
        "sample": sample,
    }
    with open(report_path, "w") as file:
        json.dump(found, file, default=str)
    os._exit(0)


def instead_of_training(_model, _epochs, dataset, **_):
    batch = next(dataset.create_dict_iterator(output_numpy=True, num_epochs=1))
    network = trainer.trainer.real_model
    report(network, {name: column[0].tolist() for name, column in batch.items() if column.ndim == 2})


Model.train = instead_of_training
GenerationMixin.generate = lambda network, *_, **__: report(network)

config = MindFormerConfig(path)
build_context(config)
trainer = Trainer(config)
if config.run_mode == "predict":
    trainer.predict(predict_checkpoint=config.load_checkpoint, input_data="a b")
else:
    trainer.train()
