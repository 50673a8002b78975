"""Text becomes tokens: by a pretrained model's own tokenizer, or by one that needs no download and no vocabulary."""

import functools
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedray.base import hub
from fedray.base.errors import InputError

BYTES = "bytes"
WORDS = "words"
DEFAULT_MAX_TOKENS = 512
_BUCKETS = 2**15
_END_OF_BYTES = 257
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\w+|[^\w\s]")
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""


@dataclass(frozen=True)
class Tokenizer:
    """Under `bytes` a token is 1 + a UTF-8 byte. Under `words` it is 1 + the CRC-32 of a word, modulo 32,767."""

    name: str
    max_tokens: int

    @classmethod
    def of(cls, name: str, max_tokens: int | None) -> Self:
        most = _most_tokens(name) if hub.is_named(name) else None
        if most and max_tokens and max_tokens > most:
            raise InputError(f"data.max_tokens: {name} takes {most:,} tokens at most. Lower it.")
        return cls(name, max_tokens or min(DEFAULT_MAX_TOKENS, most or DEFAULT_MAX_TOKENS))

    @property
    def vocabulary(self) -> int:
        return {BYTES: _END_OF_BYTES + 1, WORDS: _BUCKETS}.get(self.name) or len(_pretrained(self.name))

    def encode(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Give each text's tokens, and the number of texts that were cut to `max_tokens`."""
        tokens = self._whole(texts, with_special=True)
        long = [place for place, own in enumerate(tokens) if len(own) > self.max_tokens]
        for place in long:
            if hub.is_named(self.name):  # It keeps the special token that ends a text.
                (tokens[place],) = self._by_pretrained([texts[place]], truncation=True, max_length=self.max_tokens)
            else:
                tokens[place] = tokens[place][: self.max_tokens]
        return tokens, len(long)

    def encode_pairs(self, prompts: Sequence[str], responses: Sequence[str]) -> tuple[list[list[int]], list[int], int]:
        """Join each prompt, a line break, its response and the end token. Also give each prompt's length.

        A pair that is too long loses the start of its prompt, down to half the tokens, and then its response's end.
        """
        start = None if self.name == BYTES else _pretrained(self.name).bos_token_id
        end = _END_OF_BYTES if self.name == BYTES else _pretrained(self.name).eos_token_id
        asked = self._whole([f"{prompt}\n" for prompt in prompts], with_special=True)
        answered = self._whole(responses, with_special=False)
        tokens, prompt_lengths = [], []
        cut = 0
        for prompt, response in zip(asked, answered):
            response = response if end is None else [*response, end]
            cut += len(prompt) + len(response) > self.max_tokens
            room = max(self.max_tokens - len(response), self.max_tokens // 2)
            if len(prompt) > room:
                kept = [start] if prompt[0] == start else []  # A model such as Llama needs it before every text.
                prompt = [*kept, *prompt[len(prompt) - room + len(kept) :]]
            tokens.append([*prompt, *response][: self.max_tokens])
            prompt_lengths.append(len(prompt))
        return tokens, prompt_lengths, cut

    def _whole(self, texts: Sequence[str], with_special: bool) -> list[list[int]]:
        if self.name == BYTES:
            return [[1 + byte for byte in text.encode(errors="replace")] for text in texts]
        if self.name == WORDS:
            return [list(map(_bucket, _WORD.findall(unicodedata.normalize("NFKC", text).casefold()))) for text in texts]
        return self._by_pretrained(texts, add_special_tokens=with_special, verbose=False)

    def _by_pretrained(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        """JSON can hold half an emoji, which a pretrained tokenizer would not take."""
        return _pretrained(self.name)([text.encode(errors="replace").decode() for text in texts], **options).input_ids


@functools.lru_cache(2**17)
def _bucket(word: str) -> int:
    return 1 + zlib.crc32(word.encode(errors="replace")) % (_BUCKETS - 1)


@functools.lru_cache(2)
def _pretrained(name: str) -> Any:
    return hub.load_tokenizer(name)


def _most_tokens(name: str) -> int:
    positions = getattr(hub.load("AutoConfig", name), "max_position_embeddings", None)
    return min(filter(None, [positions, _pretrained(name).model_max_length]))
