"""The script that `msctx launch FILE` runs: MindFormers' own trainer, as its run_mindformer.py calls it.

trainer.py CONFIG
"""

import os
import sys


def main(path: str) -> None:
    from msctx.config import read_config
    from msctx.dialects import make_job

    if folder := os.environ.get("REGISTER_PATH"):
        sys.path.append(folder)
    config = read_config(path)
    output = make_job(config).output_dir(os.environ)
    os.environ["LOCAL_DEFAULT_PATH"] = os.path.realpath(os.path.expanduser(output))  # its import starts a log there
    if config.is_pynative_file:
        _run_pynative_trainer(path)
    else:
        _run_graph_trainer(path)


def _run_pynative_trainer(path: str) -> None:
    from mindformers.pynative.trainer import Trainer

    Trainer(path).train()


def _run_graph_trainer(path: str) -> None:
    from mindformers import MindFormerConfig, Trainer, build_context

    config = MindFormerConfig(path)
    build_context(config)
    trainer = Trainer(config)
    if config.run_mode == "eval":
        trainer.evaluate(eval_checkpoint=config.load_checkpoint)
    elif config.run_mode in ("predict", "predict_with_train_model"):
        trainer.predict(
            predict_checkpoint=config.load_checkpoint,
            input_data=config.input_data,
            batch_size=config.predict_batch_size,
            adapter_id=config.adapter_id,
        )
    else:
        trainer.train()


if __name__ == "__main__":
    del sys.path[0]  # the modules beside this one must not hide others of their names
    main(sys.argv[1])
