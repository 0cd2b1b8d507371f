"""What each of MindFormers' data loaders yields, and which files it reads."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msctx.config.paths import MEGATRON_LOADER, located
from msctx.config.schema.kinds import ANYTHING, COUNT, FLAG, WHOLE, list_of
from msctx.dialects.base import Dialect
from msctx.job.data import Content, Loader, NamedPath, Need
from msctx.job.sections import Component, Setting
from msctx.job.setting import absent
from msctx.system import headers

ALPACA = "AlpacaInstructDataHandler"
PACKING = "PackingHandler"
TOKEN_COLUMNS = ("input_ids", "labels", "loss_mask", "position_ids")

_HUGGING_FACE = ("HFDataLoader", "CommonDataLoader")
PATHS_OF_SPLITS = ("train_data_path", "valid_data_path", "test_data_path")
_KEYS_OF_HANDLERS = {ALPACA: ("seq_length", "tokenizer"), PACKING: ("seq_length",), "take": ("n",), "skip": ("n",)}


def training_loader(dialect: Dialect, *, is_legacy: bool) -> Loader:
    used = {each.key: each for each in dialect.components}
    loader = dialect.component("dataset_loader", "train_dataset.data_loader", "type")
    if loader.key not in used or not dialect.registry.is_built_in(loader):
        found = _with_mask(dialect, Loader(is_own=bool(dialect.registry.own_signature(loader))), loader.key)
        found = replace(found, columns=())
    elif loader.class_name == MEGATRON_LOADER:
        found = _megatron(dialect, loader)
    elif loader.class_name in _HUGGING_FACE and dialect.registry.release.since("1.7"):
        found = _hugging_face(dialect, loader, is_legacy=is_legacy)
    else:
        found = _mindrecord(dialect, loader) if loader.class_name == "MindDataset" else Loader()
    if "train_dataset" in used and "train_dataset_task" in used:
        return replace(found, needs=(*found.needs, (used["train_dataset"], ("data_loader",))))
    return found


def pynative_loader(dialect: Dialect, loader: Component) -> Loader:
    """The PyNative trainer looks one flag up with no default."""
    flag = ("create_compressed_eod_mask",)
    if loader.class_name == MEGATRON_LOADER:
        found = _megatron(dialect, loader)
        return replace(
            found, needs=(*found.needs, (dialect.component("megatron_config", f"{loader.key}.config"), flag))
        )
    if loader.class_name == "HFDataLoader":
        found = _hugging_face(dialect, loader, is_legacy=False)
        return replace(found, needs=(*found.needs, (loader, flag)))
    if loader.class_name == "MindDataset":
        return replace(_mindrecord(dialect, loader), needs=((loader, ("dataset_files",)),))
    return Loader(length=dialect.read(f"{loader.key}.seq_length", COUNT))


def _megatron(dialect: Dialect, loader: Component) -> Loader:
    config = dialect.component("megatron_config", f"{loader.key}.config")
    needs: list[Need] = [(loader, (name,)) for name in ("datasets_type", "sizes", "config")]
    needs += [(config, ("seq_length",)), (config, ("data_path", *PATHS_OF_SPLITS))]
    if not any(config[name].given for name in PATHS_OF_SPLITS):
        needs.append((config, ("split",)))
    # In 1.9 this task passes `drop_remainder` on without a default. Its own copy of the dataset may hold it.
    is_causal = dialect.written("train_dataset_task.type") == "CausalLanguageModelDataset"
    has_copy = dialect.written("train_dataset_task.dataset_config.drop_remainder") is not None
    if is_causal and not has_copy and dialect.registry.release.name == "1.9":
        needs.append((dialect.component("dataset_config", "train_dataset"), ("drop_remainder",)))
    found = Loader(
        length=dialect.read(f"{config.key}.seq_length", COUNT),
        mask_length=dialect.read(f"{config.key}.eod_pad_length", COUNT, 128),
        sizes=dialect.read(f"{loader.key}.sizes", list_of(WHOLE, least=1)),
        needs=tuple(needs),
        label_shifts=(loader.whole,),
        needs_sliced_inputs=True,
        corpus=config,
    )
    return replace(_with_mask(dialect, found, config.key, by_default=True), splits_batch=True)


def _hugging_face(dialect: Dialect, loader: Component, *, is_legacy: bool) -> Loader:
    handlers = {each.class_name: each for each in _handlers(dialect, loader)}
    alpaca = handlers.get(ALPACA)
    packing = handlers.get(PACKING)
    tokenizers = [each["tokenizer"].otherwise(None) for each in handlers.values()]
    found = Loader(
        mask_length=dialect.read(f"{loader.key}.compressed_eod_mask_length", COUNT, 128),
        needs=tuple(_needs_of_hugging_face(loader, handlers)),
        handlers=tuple(_handlers(dialect, loader)),
        options=loader,
        label_shifts=(alpaca.whole,) if alpaca else (),
        takes_models_tokenizer=not is_legacy
        and any(each and "pretrained_model_dir" not in str(each) for each in tokenizers),
    )
    if packing:
        shifts = packing["pack_strategy"].otherwise(loader["packing"].otherwise(None)) == "pack"
        if loader["streaming"].otherwise(False):
            shifts = False
            found = replace(found, packs_stream=loader["streaming"])
        found = replace(found, length=dialect.read(f"{packing.key}.seq_length", COUNT), needs_sliced_inputs=True)
        found = replace(found, label_shifts=found.label_shifts + ((packing.whole,) if shifts else ()))
    elif alpaca:
        is_padded = alpaca["padding"].otherwise(True) and not alpaca["is_dynamic"].otherwise(False)
        length = dialect.read(f"{alpaca.key}.seq_length", COUNT) if is_padded else absent()
        unpadded = alpaca["padding"] if alpaca["padding"].otherwise(True) is False else None
        found = replace(found, length=length, extra_tokens=int(is_legacy), unpadded=unpadded)
    found = _with_mask(dialect, found, loader.key, always=bool(packing))
    ends_with_alpaca = alpaca and list(handlers)[-1] in (ALPACA, "take", "shuffle", "select")
    if found.mask_column:
        flag = "create_attention_mask" if found.mask_column == "attention_mask" else "create_compressed_eod_mask"
        return replace(found, unpacked_mask=loader[flag] if ends_with_alpaca and not packing else None)
    return replace(found, columns=TOKEN_COLUMNS[:2] if ends_with_alpaca else ())


def _needs_of_hugging_face(loader: Component, handlers: dict[str, Component]) -> Iterator[Need]:
    yield loader, ("path", "dataset_path")
    if loader["streaming"].otherwise(False) is True:
        yield from ((loader, (name,)) for name in ("size", "dataset_state_dir"))
    for name, handler in handlers.items():
        yield from ((handler, (key,)) for key in _KEYS_OF_HANDLERS.get(name, ()))


def _mindrecord(dialect: Dialect, loader: Component) -> Loader:
    found = Loader(needs=((loader, ("dataset_dir", "dataset_files")),))
    name = loader["dataset_files"].otherwise(loader["dataset_dir"].otherwise(None))
    name = name[0] if isinstance(name, tuple) and name else name
    if isinstance(name, str) and (path := located(name, dialect.config.path)):
        with suppress(ValueError, OSError, StopIteration):  # `data-format` reports it
            return replace(found, columns=headers.mindrecord(next(iter(headers.mindrecord_files(Path(path))))))
    return found


def _with_mask(
    dialect: Dialect, found: Loader, section: str, *, by_default: bool = False, always: bool = False
) -> Loader:
    compressed = dialect.read(f"{section}.create_compressed_eod_mask", FLAG, False)
    is_square = always or dialect.read(f"{section}.create_attention_mask", FLAG, by_default).if_known()
    mask = "attention_mask" if is_square else None
    if compressed.if_known():
        mask = "actual_seq_len"
    columns = (*TOKEN_COLUMNS, mask) if mask else TOKEN_COLUMNS
    return replace(found, columns=columns, mask_column=mask, compressed_mask=compressed, splits_batch=bool(mask))


def _handlers(dialect: Dialect, loader: Component) -> list[Component]:
    items = loader["handler"].otherwise(())
    count = len(items) if isinstance(items, tuple) else 0
    return [dialect.component("data_handler", f"{loader.key}.handler.{index}", "type") for index in range(count)]


def paths(dialect: Dialect, loader: Component) -> Iterator[NamedPath]:
    if loader.class_name == MEGATRON_LOADER:
        for name in ("data_path", *PATHS_OF_SPLITS):
            yield dialect.read(f"{loader.key}.config.{name}", ANYTHING), "corpus"
        return
    content: Content = "mindrecord" if loader.class_name == "MindDataset" else "data"
    yield from ((loader[name], content) for name in ("dataset_dir", "dataset_files", "data_files"))
    for owner in (loader, *_handlers(dialect, loader)):
        yield from tokenizer_paths(dialect, f"{owner.key}.tokenizer")


def tokenizer_paths(dialect: Dialect, section: str) -> Iterator[tuple[Setting[object], Content]]:
    for name in ("vocab_file", "merges_file", "tokenizer_file", "pretrained_model_dir"):
        yield dialect.read(f"{section}.{name}", ANYTHING), "tokenizer"
