"""Gives a rank that reads no data the sizes that rank 0 would send it. A dry run's broadcast brings only zeros."""

from typing import Any

from mindformers.dataset.dataloader import hf_dataloader


def answer_broadcast_of_sizes() -> None:
    mock = hf_dataloader.MockHFDataLoader
    create = mock.__init__

    def with_real_sizes(self: Any, config: Any, **_received: Any) -> None:
        loader = hf_dataloader.HFDataLoader
        dataset = loader.load_dataset(config)
        if config.process is not None:
            dataset, config = loader.process_dataset(config, dataset)
        source = loader.wrap_dataset(config, dataset).source
        create(self, config, len(source), len(source.column_names), len(source[0][0]))

    mock.__init__ = with_real_sizes
