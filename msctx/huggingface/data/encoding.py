"""Samples to tokens, with the model's own tokenizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from msctx.diagnostics import MsctxError
from msctx.huggingface.data.chat import Chat, ChatTemplate, Span, plain_template
from msctx.huggingface.data.conversations import Conversation
from msctx.huggingface.data.files import BadRecord
from msctx.huggingface.data.samples import Sample, Text, Tokens
from msctx.huggingface.tokens import read_json, special_tokens

Written = Chat | Text | Tokens


class Encoder:
    def __init__(self, folder: Path, *, trust_remote_code: bool) -> None:
        self.tokenizer = _load_tokenizer(folder, trust_remote_code=trust_remote_code)
        self.vocabulary: int = read_json(folder / "config.json").get("vocab_size") or len(self.tokenizer)
        self.has_own_template = bool(self.tokenizer.chat_template)
        self.has_chats = False
        self.lost_reasonings = 0
        self.model_ends = sorted(special_tokens(folder).ends)
        if not self.tokenizer.eos_token and not self._texts_of(self.model_ends):
            raise MsctxError(f"{folder} names no end token; add `eos_token` to its tokenizer_config.json")
        self.tokenizer.eos_token = self.tokenizer.eos_token or self._texts_of(self.model_ends)[0]
        if self.tokenizer.is_fast:  # tokenizer.json may ask for both
            self.tokenizer.backend_tokenizer.no_truncation()
            self.tokenizer.backend_tokenizer.no_padding()

    @cached_property
    def template(self) -> ChatTemplate:
        tokenizer = self.tokenizer
        if not self.has_own_template:
            starts = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = plain_template(with_start_token=starts)
        added = tokenizer.get_added_vocab()
        return ChatTemplate(tokenizer, [text for text in self._texts_of(self.model_ends) if text in added])

    @property
    def end_tokens(self) -> list[int]:
        """Returns the tokens that end a sample. The first is the one that the model learns to stop with."""
        first = self.template.end_of_turn if self.has_chats else self.tokenizer.eos_token
        return list(dict.fromkeys([self.tokenizer.convert_tokens_to_ids(first), *self.model_ends]))

    @property
    def pad_token(self) -> int:
        pad = self.tokenizer.pad_token_id
        return int(pad if pad is not None and pad < self.vocabulary else self.tokenizer.eos_token_id)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def written(self, sample: Sample) -> Written:
        """Raises BadRecord."""
        if isinstance(sample, Tokens):
            if not 0 <= min(sample.ids) <= max(sample.ids) < self.vocabulary:
                raise BadRecord(f"its tokens go from {min(sample.ids)} to {max(sample.ids)}, past this vocabulary")
            return sample
        written = self.template.chat_of(sample) if isinstance(sample, Conversation) else sample
        try:
            written.text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"it holds half a character, {error.object[error.start]!r}") from error
        if isinstance(written, Chat):
            self.has_chats = True
            self.lost_reasonings += written.lost_reasonings
        return written

    def encode(self, batch: Sequence[Written]) -> list[Tokens]:
        """With a fast tokenizer, other threads run meanwhile."""
        chats = iter(self._encode_chats([each for each in batch if isinstance(each, Chat)]))
        texts = iter(self._encode_texts([each.text for each in batch if isinstance(each, Text)]))
        return [
            each if isinstance(each, Tokens) else next(chats if isinstance(each, Chat) else texts) for each in batch
        ]

    def _encode_chats(self, chats: list[Chat]) -> list[Tokens]:
        if not self.tokenizer.is_fast:
            return list(map(self._encode_slowly, chats))
        texts = [chat.text for chat in chats]
        encodings = self.tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
        pairs = zip(encodings, chats, strict=True)
        return [Tokens(encoding.ids, _in_tokens(chat.learnt, encoding.offsets)) for encoding, chat in pairs]

    def _encode_slowly(self, chat: Chat) -> Tokens:
        """A tokenizer in Python gives no offsets."""
        ids = self.tokenizer.encode(chat.text, add_special_tokens=False)

        def tokens_before(position: int) -> int:
            return len(commonprefix([ids, self.tokenizer.encode(chat.text[:position], add_special_tokens=False)]))

        return Tokens(ids, [(tokens_before(start), tokens_before(end)) for start, end in chat.learnt])

    def _encode_texts(self, texts: list[str]) -> list[Tokens]:
        if self.tokenizer.is_fast:
            encoded = [each.ids for each in self.tokenizer.backend_tokenizer.encode_batch(texts)]
        else:
            encoded = list(map(self.tokenizer.encode, texts))
        end = self.tokenizer.eos_token_id
        ended = (ids if ids[-1:] == [end] else [*ids, end] for ids in encoded)
        return [Tokens(ids, [(0, len(ids))]) for ids in ended]

    def _texts_of(self, tokens: list[int]) -> list[str]:
        known = [token for token in tokens if token < len(self.tokenizer)]
        return [text for text in self.tokenizer.convert_ids_to_tokens(known) if text]


def _in_tokens(spans: list[Span], offsets: list[Span]) -> list[Span]:
    """A token that is partly in a span belongs to it."""
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        for start, end in spans
    ]


def _load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    settings = read_json(folder / "tokenizer_config.json")
    if "auto_map" in settings and not trust_remote_code:
        raise MsctxError(f"the tokenizer of {folder} is a program in that folder; to run it, add --trust-remote-code")
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    # transformers 4 knows neither of these forms, which transformers 5 saves.
    if isinstance(settings.get("extra_special_tokens"), list):
        options["extra_special_tokens"] = {}
    loader = PreTrainedTokenizerFast if settings.get("tokenizer_class") == "TokenizersBackend" else AutoTokenizer
    try:
        return loader.from_pretrained(str(folder), **options)
    except Exception as error:  # tokenizers raises Exception itself
        cause = str(error).strip().partition("\n")[0]
        raise MsctxError(f"the tokenizer of {folder} cannot be loaded ({cause}); download its files again") from error
