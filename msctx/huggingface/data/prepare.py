"""The steps of `msctx prepare`."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from msctx.diagnostics import MsctxError, plural
from msctx.huggingface.data.encoding import Encoder, Written
from msctx.huggingface.data.files import BadRecord, Source, data_files, records_in
from msctx.huggingface.data.marking import marked_sample
from msctx.huggingface.data.options import DataOptions
from msctx.huggingface.data.result import PrepareResult
from msctx.huggingface.data.rows import RowPlan, RowWriter, plan_rows
from msctx.huggingface.data.samples import SampleReader, Text, Tokens, UnusedText
from msctx.huggingface.data.store import TokenStore
from msctx.huggingface.tokens import chat_template, tokenizer_identity, usual_length
from msctx.job.prepared import PreparedData
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile
from msctx.system.processes import interruptible

_CHARACTERS_OF_A_BATCH = 2**19
_MOST_LEFT_OUT = 0.1  # of the samples, unless the user says so
_LENGTH_STEP = 128
_MUCH_PADDING = 0.25


@contextmanager
def tokenized(
    model: Path, data: Sequence[Path], output: OutputFile, options: DataOptions, messenger: Messenger
) -> Iterator["TokenizedData"]:
    """The tokens wait beside the output, in a file that has no name and so cannot be left behind."""
    files = data_files(data, messenger)
    output = replace(output, inputs=[*data, *(file for file in files if isinstance(file, Path))])
    messenger.status("loading the tokenizer")
    encoder = Encoder(model, trust_remote_code=options.trust_remote_code)
    beside = next(filter(Path.is_dir, Path(output.path).absolute().parents))
    with interruptible(), tempfile.TemporaryFile(dir=beside) as scratch:
        found = TokenizedData(model, encoder, TokenStore(scratch), output, options, messenger)
        found.read(files)
        yield found


class TokenizedData:
    def __init__(
        self,
        model: Path,
        encoder: Encoder,
        store: TokenStore,
        output: OutputFile,
        options: DataOptions,
        messenger: Messenger,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.store = store
        self.options = options
        self.messenger = messenger
        self.reader = SampleReader(options)
        self.output = output
        self.bad_records = 0
        self.first_bad_record = ""

    def read(self, files: Sequence[Source]) -> None:
        """One batch is tokenized while the next is read."""
        with ThreadPoolExecutor(1) as worker:
            stored: Future[None] | None = None
            for batch in self._batches(files):
                if stored:
                    stored.result()
                stored = worker.submit(self._store, batch)
            if not stored:
                cause = f"; the first bad one is {self.first_bad_record}" if self.bad_records else ""
                raise MsctxError(f"the data has no usable record{cause}")
            stored.result()
        if self.store.largest_token >= self.encoder.vocabulary:
            raise MsctxError(
                f"the tokenizer gives token {self.store.largest_token}, but config.json has a `vocab_size` of "
                f"{self.encoder.vocabulary}; give {self.model} the tokenizer of this model"
            )

    def _store(self, batch: list[Written]) -> None:
        self.store.add(self.encoder.encode(batch), [isinstance(each, Text) for each in batch])

    def _batches(self, files: Sequence[Source]) -> Iterator[list[Written]]:
        batch: list[Written] = []
        size = 0
        for count, written in enumerate(self._written(files), 1):
            batch.append(written)
            size += len(written.ids if isinstance(written, Tokens) else written.text)
            if size >= _CHARACTERS_OF_A_BATCH:
                self.messenger.status(f"tokenizing: {_roughly(count):,} samples so far")
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _written(self, files: Sequence[Source]) -> Iterator[Written]:
        for file in files:
            for place, record in records_in(file):
                try:
                    yield self.encoder.written(self.reader.sample_of(record))
                except UnusedText as error:
                    raise MsctxError(f"{place}: {error}") from error
                except BadRecord as error:
                    if not self.options.skip_bad:
                        raise MsctxError(f"{place}: {error}\nto leave such records out, add --skip-bad") from error
                    self.bad_records += 1
                    self.first_bad_record = self.first_bad_record or f"{place}: {error}"

    @property
    def samples(self) -> int:
        return len(self.store.lengths)

    @property
    def total_tokens(self) -> int:
        return int(self.store.lengths.sum(dtype=np.int64))

    @property
    def longest(self) -> int:
        """A text does not count, since it can be split."""
        return int(self.store.lengths[~self.store.is_text].max(initial=0))

    def plan(self, length: int | None, *, pack: bool = True) -> RowPlan:
        """Raises MsctxError if many samples are too long."""
        if not length:
            usual = usual_length(self.model)
            length = usual if pack else min(usual, _rounded_up(int(self.store.lengths.max())))
        self.messenger.status("packing")
        plan = plan_rows(self.store, length, pack=pack)
        count = self.samples
        is_too_many = len(plan.too_long) > _MOST_LEFT_OUT * count and not self.options.skip_long
        if is_too_many or len(plan.too_long) == count:
            advice = f"--seq-length {_rounded_up(self.longest)} holds them all"
            if len(plan.too_long) < count:
                advice += ", and --skip-long leaves them out"
            raise MsctxError(f"{len(plan.too_long):,} of {count:,} samples are longer than {length:,} tokens; {advice}")
        return plan

    def write(self, plan: RowPlan) -> PrepareResult:
        encoder = self.encoder
        samples = self.samples - len(plan.too_long)
        writer = RowWriter(self.store, plan, encoder.pad_token, encoder.end_tokens)

        def record() -> PreparedData:
            return PreparedData(
                length=plan.length,
                is_packed=plan.is_packed,
                rows=len(plan.rows),
                samples=samples,
                tokens=plan.tokens,
                most_samples_in_a_row=int(np.diff(plan.rows.ends, prepend=0).max()),
                counted_ends=writer.counted_ends,
                end_tokens=tuple(encoder.end_tokens),
                template=self._template(),
                has_plain_template=encoder.has_chats and not encoder.has_own_template,
                tokenizer=tokenizer_identity(self.model),
            )

        def progress(rows: int) -> None:
            self.messenger.status(f"writing the rows: {10 * rows // len(plan.rows) * 10}%")

        with self.output.writing(copy_of=self.output.inputs) as draft:
            writer.write(draft, record, progress)
        return PrepareResult(
            output=str(self.output.path),
            seq_length=plan.length,
            samples=samples,
            too_long=len(plan.too_long),
            bad_records=self.bad_records,
            rows=len(plan.rows),
            tokens=plan.tokens,
            counted_tokens=writer.counted_tokens,
            padding=plan.padding,
            median_length=int(np.median(self.store.lengths)),
            longest=int(self.store.lengths.max()),
            unused_columns=tuple(self.reader.unused_columns),
            sample=self._first_sample(plan),
            notes=tuple(self._notes(plan, writer)),
        )

    def _template(self) -> str | None:
        if not self.encoder.has_chats:
            return None
        return chat_template(self.model) or str(self.encoder.tokenizer.get_chat_template())

    def _first_sample(self, plan: RowPlan) -> str:
        marked = self.store.read(plan.starts[:1].tolist(), plan.lengths[:1].tolist())
        is_learnt = [False, *(marked[1:] >= 0).tolist()]
        return marked_sample(np.maximum(marked, ~marked).tolist(), is_learnt, self.encoder.decode)

    def _notes(self, plan: RowPlan, writer: RowWriter) -> Iterator[str]:
        encoder = self.encoder
        if encoder.has_chats and not encoder.has_own_template:
            end = encoder.template.end_of_turn
            yield f"the model has no chat template, so the samples have a plain format, and each answer ends in {end}"
        if encoder.has_chats and encoder.model_ends and encoder.end_tokens[0] not in encoder.model_ends:
            end = encoder.template.end_of_turn
            yield f"answers end in {end}, at which this model does not stop; `msctx export` makes it stop there"
        if not writer.counted_ends:
            yield "no label is one of the model's end tokens, so it would not learn to stop"
        if len(plan.too_long):
            held = f"--seq-length {_rounded_up(self.longest)} holds them all"
            yield f"left out, as longer than {plan.length:,} tokens: {plural(len(plan.too_long), 'sample')}; {held}"
        if plan.split_texts:
            yield f"split over several rows, with no token lost: {plural(plan.split_texts, 'text')}"
        if self.bad_records:
            yield f"left out: {plural(self.bad_records, 'bad record')}; the first is {self.first_bad_record}"
        if encoder.lost_reasonings:
            turns = plural(encoder.lost_reasonings, "earlier turn")
            yield f"the template leaves out the reasoning of {turns}; to train on it, make each the end of a sample"
        if plan.padding > _MUCH_PADDING and len(plan.rows) > 1:
            yield f"{plan.padding:.0%} of the tokens are padding; another --seq-length may fill the rows better"


def _rounded_up(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _roughly(count: int) -> int:
    """Keeps the first digit, so that a log gets few lines."""
    unit: int = 10 ** (len(str(count)) - 1)
    return count // unit * unit
