"""`fl.tokenize`: a batched map from text to an array of tokens that ends with the end token.

Every library gives the same form: the tokens that its tokenizer puts before a text, the whole text,
and one end token. Nothing is truncated or padded. No library is imported for a user who does not
have its tokenizer in hand.
"""

import copy
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.arguments import integer
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.stages.maps import BatchedFunction, field_of

Ids: TypeAlias = Sequence[int] | Array

_PROBES = "a", "0", "A", "."
_BARE = str, bytes, type(None)


def tokenize(tokenizer: Any, field: Any = "text", *, end: int | str | None = None) -> "Tokenize":
    """A batched map from text to an int32 array of its tokens and the end token.

    Special tokens that the tokenizer adds, such as Llama's first one, are kept. A tokenizer that
    closes each text by itself, as T5's and BERT's do, gets no second end token.

    Args:
        tokenizer: Of transformers, tokenizers, gigatoken, fastokens or tiktoken. Or a function that
            makes one, for those that cannot be sent to a worker process.
        field: Where a sample has its text. A sample may also be the text itself.
        end: The end token or its id, for a tokenizer that names none, or to use another.

    `end` is needed for a `tokenizers.Tokenizer`, for fastokens, and for a gigatoken tokenizer that
    was loaded from a file or a name. For fastokens, give a function that makes the tokenizer. Under
    tiktoken, a special token's name within a text stays ordinary text, where the others give that
    token.

    Examples:
        >>> import transformers
        >>> import functional_loader as fl
        >>> gpt2 = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> tokens = fl.source([{"text": "Hello world"}]).map(fl.tokenize(gpt2))
        >>> tokens.step(tokens.init())[0].tolist()
        [15496, 995, 50256]
    """
    return Tokenize(tokenizer, field, end)


class Tokenize(BatchedFunction):
    """The function that `tokenize` returns."""

    __name__ = "tokenize"

    def __init__(self, tokenizer: Any, field: Any, end: int | str | None) -> None:
        self._field = field
        self._encoder = _encoder_for(tokenizer)
        self._before, after = _frame(self._encoder, end)
        self._between = np.concatenate([after, self._before])

    @property
    def is_fast(self) -> bool:
        """Whether it gives a million tokens in a small part of a second."""
        return self._encoder.is_fast

    def __call__(self, samples: list[Any]) -> list[Array]:
        if not isinstance(samples, list):
            raise final(Unfit("tokenize takes a list of samples. Write .map(fl.tokenize(...))."))
        encoded = self._encoder.encode(list(map(self._text_of, samples)))
        # NumPy converts a list faster when it is told the type.
        arrays = [np.asarray(ids, np.uint32) for ids in encoded]
        # One copy for all texts is much faster than one for each. The results are its slices.
        parts = [self._before]
        for array in arrays:
            parts += array, self._between
        tokens = np.concatenate(parts).view(np.int32)
        added = len(self._between)
        edges = accumulate((len(array) + added for array in arrays), initial=0)
        return [tokens[start:stop] for start, stop in pairwise(edges)]

    def _text_of(self, sample: Any) -> str:
        if type(sample) is dict and type(text := sample.get(self._field)) is str:
            return text  # The usual case needs no more.
        text = sample if isinstance(sample, _BARE) else field_of(sample, self._field)
        if isinstance(text, str):
            return text
        if isinstance(text, bytes):
            return text.decode()
        raise Unfit(f"tokenize needs text, and got {text!r:.60}. Mend or filter it upstream.")


def _frame(encoder: "_Encoder", end: int | str | None) -> tuple[Array, Array]:
    """The tokens that go before each text, and those that go after it."""
    before, after = _added_tokens(encoder)
    if end is not None:
        end_id = _end_id(encoder, end)
        if end_id not in after:
            after.append(end_id)
    elif not after:
        if encoder.end is None:
            raise PipelineError(
                "tokenize cannot tell which token ends a document, since this tokenizer names "
                'none. Give the token or its id, as in end="<|endoftext|>".'
            )
        after.append(encoder.end)
    return np.array(before, np.uint32), np.array(after, np.uint32)


def _added_tokens(encoder: "_Encoder") -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer itself puts before and after a text.

    A text may encode to nothing, or to an id that is also added, as where the unknown token is the
    first one too. Such a text fits at several places among the added tokens, so the next is tried.
    """
    for probe in encoder.probes():
        (encoded,) = encoder.encode([probe])
        plain, framed = list(encoded), encoder.framed(probe)
        starts = [at for at in range(len(framed) + 1) if framed[at : at + len(plain)] == plain]
        if len(starts) == 1:
            return framed[: starts[0]], framed[starts[0] + len(plain) :]
    raise PipelineError(
        "tokenize cannot tell which tokens this tokenizer puts before a text and which after it. "
        "Call the tokenizer in a map of your own, and append the end token there."
    )


def _end_id(encoder: "_Encoder", end: int | str) -> int:
    if not isinstance(end, str):
        return integer("tokenize's end", end, 0)
    found = encoder.id_of(end)
    if found is None:
        raise PipelineError(f"tokenize's end={end!r} is no token of this tokenizer.")
    return found


def _encoder_for(tokenizer: Any) -> "_Encoder":
    def is_a(module: str, name: str) -> bool:
        return isinstance(tokenizer, getattr(sys.modules.get(module), name, ()))

    if is_a("tokenizers", "CompiledTokenizer"):
        return _CompiledTokenizers(tokenizer)
    if is_a("tokenizers", "Tokenizer"):
        if hasattr(tokenizer, "compile"):
            return _CompiledTokenizers(tokenizer.compile())
        return _Tokenizers(tokenizer)
    if is_a("gigatoken", "Tokenizer"):
        return _Gigatoken(tokenizer)
    if is_a("gigatoken", "HFCompat") or is_a("gigatoken", "TiktokenCompat"):
        return _Gigatoken(tokenizer.tokenizer)
    if is_a("fastokens", "Tokenizer"):
        return _Fastokens(tokenizer)
    if is_a("tiktoken", "Encoding"):
        return _Tiktoken(tokenizer)
    if is_a("transformers", "PreTrainedTokenizerBase"):
        if not tokenizer.is_fast:
            return _Transformers(tokenizer)
        # With the backend alone, a worker need not import transformers.
        return _Tokenizers(tokenizer.backend_tokenizer, tokenizer.eos_token_id)
    if callable(tokenizer) and not hasattr(tokenizer, "tokenizer"):
        return _Made(tokenizer)
    raise PipelineError(
        "tokenize takes a tokenizer of transformers, tokenizers, gigatoken, fastokens or tiktoken, "
        f"not a {type(tokenizer).__name__}. Load one, as by AutoTokenizer.from_pretrained(name)."
    )


class _Encoder:
    """One library's tokenizer. The defaults suit those with the methods of `tokenizers`."""

    end: int | None = None
    """The end token's id, if the tokenizer names one."""
    is_fast = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        """Each text's tokens, with no special token added."""
        raise NotImplementedError

    def framed(self, text: str) -> list[int]:
        """A text's tokens, with the special tokens that the tokenizer adds."""
        return list(self._tokenizer.encode(text, add_special_tokens=True).ids)

    def probes(self) -> Iterable[str]:
        """Texts that are likely to encode to ordinary tokens."""
        return _PROBES

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


class _Tokenizers(_Encoder):
    def __init__(self, tokenizer: Any, end: int | None = None) -> None:
        # A tokenizer.json may turn these on, and so does a call of transformers that asks for them.
        own = copy.deepcopy(tokenizer)
        own.no_truncation()
        own.no_padding()
        super().__init__(own)
        self.end = end
        self._splits_special_tokens = tokenizer.encode_special_tokens  # No copy keeps this.

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        if self._splits_special_tokens and not self._tokenizer.encode_special_tokens:
            self._tokenizer.encode_special_tokens = True
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return (encoding.ids for encoding in encodings)

    def probes(self) -> Iterable[str]:
        yield from _PROBES
        yield from sorted(self._tokenizer.get_vocab(with_added_tokens=False))


class _CompiledTokenizers(_Encoder):
    """From version 1 of `tokenizers` on, only a compiled tokenizer encodes."""

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        encodings = self._tokenizer.encode_batch(
            texts, add_special_tokens=False, padding=None, truncation=None
        )
        return (encoding.ids for encoding in encodings)

    def framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, padding=None, truncation=None).ids)


class _Transformers(_Encoder):
    """A tokenizer of transformers that is written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.end = tokenizer.eos_token_id

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        found: list[Ids] = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        return found

    def framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.get_vocab().get(token)
        return found


class _Tiktoken(_Encoder):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.end = self.id_of("<|endoftext|>")

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        return map(self._tokenizer.encode_ordinary, texts)

    def framed(self, text: str) -> list[int]:
        return list(self._tokenizer.encode_ordinary(text))

    def id_of(self, token: str) -> int | None:
        try:
            return int(self._tokenizer.encode_single_token(token))
        except KeyError:
            return None


class _Gigatoken(_Encoder):
    """Its objects do not pickle, so it travels as the tokenizer.json that it was loaded from."""

    is_fast = True

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._json = getattr(tokenizer, "_hf_json", None)
        self.end = tokenizer.as_hf().eos_token_id if self._json else self.id_of("<|endoftext|>")

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        # On one core this is as fast as `encode_batch`, which would import awkward.
        return map(self._tokenizer.encode, texts)

    def framed(self, text: str) -> list[int]:
        tokenizer = self._tokenizer.as_hf() if self._json else self._tokenizer
        return list(map(int, tokenizer.encode(text)))

    def id_of(self, token: str) -> int | None:
        ids = {text: number for number, text in self._tokenizer.vocab.items()}
        found: int | None = ids.get(token.encode())
        return found

    def __getstate__(self) -> tuple[Any, ...]:
        if not self._json:
            raise _not_picklable("gigatoken.Tokenizer.from_tiktoken(path)")
        return type(self._tokenizer), self._json, self.end

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        kind, self._json, self.end = state
        self._tokenizer = kind.from_json(self._json)


class _Fastokens(_Encoder):
    is_fast = True

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.truncation or tokenizer.padding:
            raise PipelineError(
                "tokenize gives whole texts, and this tokenizer truncates or pads. Call its "
                "no_truncation() and no_padding() first."
            )
        super().__init__(tokenizer)

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        ids, offsets = self._tokenizer.encode_batch_flat(texts)
        flat, edges = np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<u8").tolist()
        return map(flat.__getitem__, map(slice, edges, edges[1:]))

    def __getstate__(self) -> Any:
        raise _not_picklable("fastokens.Tokenizer.from_file(path)")


def _not_picklable(example: str) -> TypeError:
    return TypeError(
        "this tokenizer cannot be sent to a worker process. Give tokenize a function that makes "
        f"it, as in fl.tokenize(lambda: {example})"
    )


class _Made(_Encoder):
    """The tokenizer that a function of the user's makes, once in each process."""

    def __init__(self, make: Any) -> None:
        self._make = make
        self.end, self.is_fast = self._made.end, self._made.is_fast

    @cached_property
    def _made(self) -> _Encoder:
        return _encoder_for(self._make())

    def encode(self, texts: list[str]) -> Iterable[Ids]:
        return self._made.encode(texts)

    def framed(self, text: str) -> list[int]:
        return self._made.framed(text)

    def id_of(self, token: str) -> int | None:
        return self._made.id_of(token)

    def __getstate__(self) -> dict[str, Any]:
        return {"_make": self._make, "end": self.end, "is_fast": self.is_fast}
