"""What a job reads: its files, and what its data loader yields."""

from dataclasses import dataclass
from typing import Literal

from msctx.job.component import Component
from msctx.job.setting import Setting, absent, fixed

COMPRESSED_MASK_LENGTH = 2048  # the shortest sequence that a compressed attention mask serves

Content = Literal["weights", "strategy", "model", "corpus", "mindrecord", "data", "tokenizer"]
NamedPath = tuple[Setting[object], Content]
Need = tuple[Component, tuple[str, ...]]  # the section must have one of these keys


@dataclass(frozen=True)
class Loader:
    """The same for Megatron's, Hugging Face's and MindRecord's loaders. What cannot be told is empty."""

    columns: tuple[str, ...] = ()
    length: Setting[int] = absent()  # of a sample, in tokens
    extra_tokens: int = 0  # that a sample has beyond `length`
    mask_column: str | None = None
    compressed_mask: Setting[bool] = fixed(False)
    mask_length: Setting[int] = fixed(128)
    sizes: Setting[tuple[int, ...]] = absent()  # samples for training, validation and test
    needs: tuple[Need, ...] = ()
    label_shifts: tuple[Setting[object], ...] = ()  # the sections that each move the labels on by one token
    needs_sliced_inputs: bool = False  # the trainer refuses a legacy model that would shift them again
    splits_batch: bool = False  # the trainer then sets a dataset strategy by itself
    corpus: Component | None = None  # the `config` section of Megatron's loader
    takes_models_tokenizer: bool = False
    handlers: tuple[Component, ...] = ()
    unpadded: Setting[object] | None = None  # what leaves its samples of different lengths
    unpacked_mask: Setting[object] | None = None  # what asks for a mask, of samples that nothing packs
    packs_stream: Setting[object] | None = None  # what makes it pack samples as it streams them
    options: Component | None = None  # where those that it does not know go to Hugging Face's `datasets`
    is_own: bool = False  # the user's class, which may need no file

    @property
    def is_megatron(self) -> bool:
        return self.corpus is not None

    def unmet_needs(self) -> list[Need]:
        sections = (need for need in self.needs if need[0].is_section)
        return [
            (section, names) for section, names in sections if not any(name in section.whole.value for name in names)
        ]


@dataclass(frozen=True)
class Data:
    loader: Loader = Loader()
    columns: Setting[tuple[str, ...]] = absent()  # that the trainer takes from the loader
    model_inputs: Setting[tuple[str, ...]] = absent()  # to which they go
    dynamic_batch: Setting[bool] = fixed(False)
    workers: tuple[Setting[int], ...] = ()  # of each dataset that is used
    section: Setting[object] = absent()
    task_class: Setting[object] = absent()
    evaluation: Setting[object] = absent()
    evaluation_loader: Component | None = None
    processor: Setting[object] = absent()
    starts_over: bool = False  # when the samples run out, also within a step
