"""A prompt and its answer as the ids of one row. Files and tasks share this."""

from nanobst.tokenizer.kinds import Tokenizer


def opening(tokenizer: Tokenizer) -> list[int]:
    """What goes before a prompt: what a pretrained model is used to, which may be nothing, or else an EOS."""
    return list(tokenizer.bos_ids) if tokenizer.conventions.pretrained else [tokenizer.eos_id]


def encode_row(tokenizer: Tokenizer, prompt: str, answer: str) -> tuple[list[int], int]:
    """The ids, and the place of the answer among them. A BOS or an end that the text spells is not repeated."""
    asked, answered = tokenizer.encode_pair(prompt, answer)
    first = opening(tokenizer)
    if asked[: len(first)] != first:
        asked = first + asked
    asked = asked or [tokenizer.eos_id]  # the answer's first token needs one before it
    ends = [n for n, token in enumerate(answered) if token in tokenizer.end_ids]
    if ends and not tokenizer.decode(answered[ends[-1] + 1 :]).strip():
        return asked + answered[: ends[-1] + 1], len(asked)
    return [*asked, *answered, tokenizer.eos_id], len(asked)


def document_opening(tokenizer: Tokenizer) -> list[int]:
    """What stands between an EOS and the next document, and in place of a split's first EOS."""
    return [token for token in opening(tokenizer) if token != tokenizer.eos_id]
