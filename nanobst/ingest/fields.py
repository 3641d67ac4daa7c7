"""Which fields of a file's rows are its text, its prompts and answers, or its chats, and their values as text."""

import datetime
import decimal
import functools
import json
import re
import string
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nanobst.errors import UserError
from nanobst.ingest.chats import is_chat, truth

Record = dict[str, Any]

TEXT_FIELDS = ("text", "content", "body", "story", "document", "article")
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
ANSWER_FIELDS = ("completion", "answer", "answers", "response", "output", "target", "targets", "solution")
CONTEXT_FIELDS = ("context", "passage")
SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
LABEL_FIELDS = ("label", "kto_tag")  # false marks a bad answer
CHAT_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
PUZZLE_FIELDS = ("puzzle", "puzzles", "quiz", "quizzes"), ("solution", "solutions")  # if no other rule fits
USUAL_FIELDS = (*TEXT_FIELDS, *PROMPT_FIELDS, *ANSWER_FIELDS, *CONTEXT_FIELDS, *SYSTEM_FIELDS, *CHAT_FIELDS)
_OF_A_QUESTION = ("choices", "options", "history")
# A prompt or an answer would be incomplete without one of these, so they are never left out unasked.
_ESSENTIAL = (*PROMPT_FIELDS, *ANSWER_FIELDS, *CONTEXT_FIELDS, *SYSTEM_FIELDS, *_OF_A_QUESTION)
ABOUT_THE_ROW = re.compile(
    r"(.*[_ .-])?(id|idx|index|uuid|url|title|name|source|date|time|timestamp|year|lang|language|author|label"
    r"|category|subject|topic|type|tags?|level|difficulty|score|count|length|split|license|meta|metadata)"
    r"|column \d+|unnamed: \d+|__index_level_\d+__"
)


@dataclass(frozen=True)
class Choice:
    """What to take from each row of a file."""

    kind: Literal["text", "rows", "instructions", "chats"]  # an instruction is a chat of two turns
    main: tuple[str, ...]  # the text, or the answer, or the lists of turns
    prompt: tuple[str, ...] = ()  # joined by a blank line, unless there is a template
    template: str = ""
    optional: tuple[str, ...] = ()  # a row may lack these: a context, a system prompt, tools or a label
    left_out: tuple[str, ...] = ()
    weighed: tuple[str, ...] = ()  # the fields that a guess rests on

    @property
    def used(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.prompt, *self.main, *self.optional]))

    @property
    def has_chats(self) -> bool:
        return self.kind in ("chats", "instructions")

    @property
    def heeds_labels(self) -> bool:
        return self.kind == "chats" or (self.kind != "text" and plain(self.main[0]) in ANSWER_FIELDS)

    def __str__(self) -> str:
        main, prompt = listed(self.main, " + "), listed(self.prompt, " + ")
        beside = [name for name in self.optional if name not in self.prompt]
        said = {
            "text": f"text from {main}",
            "rows": f"prompts from {prompt}{self.template and ' by the template'}, answers from {main}",
            "instructions": f"chats, the user's turn from {prompt} and the assistant's from {main}",
            "chats": f"chats from {main}",
        }[self.kind] + (f", with {listed(beside)}" if beside else "")
        return f"{said}; left out: {listed(self.left_out) if self.left_out else 'nothing'}"


def listed(names: Iterable[str], between: str = ", ") -> str:
    names = list(names)
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return between.join(repr(name[:30]) for name in names[:20]) + more or "no fields"


def plain(name: str) -> str:
    return name.strip().lower()


def is_blank(value: Any) -> bool:
    return not (value.strip() if isinstance(value, str) else value or isinstance(value, int | float))


def choose(sample: Sequence[Record], text_field: str, template: str, where: str) -> Choice:
    """From many rows, as any one of them may lack a field. It refuses where it would have to guess."""
    columns: dict[str, list[Any]] = {}
    for record in sample:
        for name, value in record.items():
            columns.setdefault(name, []).extend([] if is_blank(value) else [value])
    asked = [text_field] if text_field in columns else [name.strip() for name in text_field.split(",")]
    asked = [_spelt(name, columns) for name in asked if text_field]
    filled = {name: values for name, values in columns.items() if values}
    puzzles, solutions = (_among(filled, usual) for usual in PUZZLE_FIELDS)
    if len(asked) > 2:
        raise UserError(f"text_field={text_field} has too many names; give one, or PROMPT,ANSWER")
    if template:
        choice = _with_template(columns, asked, template, where)
    elif any(_holds_chats(columns.get(name, [])) for name in asked):
        choice = Choice("chats", tuple(asked))
    elif asked:
        choice = Choice("rows" if asked[1:] else "text", (asked[-1],), tuple(asked[:-1]))
    elif guess := _guessed(filled or columns, columns):
        choice = guess
    elif len(puzzles) == len(solutions) == 1 and not _among(filled, PROMPT_FIELDS):
        choice = Choice("rows", tuple(solutions), tuple(puzzles))
    else:
        raise UserError(
            f"{where}: cannot tell what to train on among {listed(columns)}; pass --text_field=NAME, or "
            "--text_field=PROMPT,ANSWER, or --prompt_template='{FIELD} {OTHER}' with --text_field=ANSWER"
        )
    of_chats = (*SYSTEM_FIELDS, *TOOL_FIELDS) if choice.has_chats else ()
    optional = [*choice.optional, *_among(columns, of_chats)]
    for name in _among(columns, LABEL_FIELDS) if choice.heeds_labels else ():
        if name not in choice.used and None not in map(truth, columns[name]):  # verdicts, and not classes
            optional.append(name)
    used = {*choice.used, *optional}
    left_out = tuple(name for name in columns if name not in used)
    weighed = () if asked or template else (*filled, *choice.used, *optional)
    return replace(choice, optional=tuple(optional), left_out=left_out, weighed=weighed)


def _spelt(name: str, names: Iterable[str]) -> str:
    """As the file has it, which may be in another case."""
    return name if name in names else next(iter(_among(names, [plain(name)])), name)


def _among(names: Iterable[str], usual: Sequence[str]) -> list[str]:
    """Those of `names` that are in `usual`, in its order."""
    return sorted((name for name in names if plain(name) in usual), key=lambda name: usual.index(plain(name)))


def _holds_chats(values: list[Any]) -> bool:
    return any(map(is_chat, values[:20]))


def _with_template(columns: dict[str, list[Any]], asked: list[str], template: str, where: str) -> Choice:
    prompt = tuple(_spelt(name, columns) for name in fields_in(template))
    if missing := [name for name in prompt if name not in columns]:
        raise UserError(f"{where}: there is no {missing[0]!r}, only {listed(columns)}; fix --prompt_template")
    others = [name for name in columns if name not in prompt and not ABOUT_THE_ROW.fullmatch(plain(name))]
    answers = asked or _among(others, ANSWER_FIELDS) or others
    if len(answers) != 1:
        raise UserError(f"{where}: the answer is one of {listed(columns)}; name it with --text_field=ANSWER")
    return Choice("rows", (answers[0],), prompt, template)


def _guessed(columns: dict[str, list[Any]], names: Collection[str]) -> Choice | None:
    """`columns` leaves out those of `names` that are always blank."""
    prompts, answers = _among(columns, PROMPT_FIELDS), _among(columns, ANSWER_FIELDS)
    if chats := [name for name, values in columns.items() if _holds_chats(values)]:
        halves = prompts[:1] + answers[:1] if prompts and answers and answers[0] in chats else []
        main = _among(chats, CHAT_FIELDS) or halves or chats[:1]
        unplaced = [name for name in chats + answers if name not in main]
        return None if unplaced or _among(main, CHAT_FIELDS)[1:] else Choice("chats", tuple(main))
    if prompts and answers:
        return _prompt_and_answer(columns, names, prompts[0], answers[0])
    content = [name for name in columns if not ABOUT_THE_ROW.fullmatch(plain(name))]
    texts = _among(columns, ["text"]) or _among(columns, TEXT_FIELDS) or content or list(columns)
    if len(texts) != 1 or set(_among(names, _ESSENTIAL)) - set(texts):
        return None
    is_text = any(isinstance(value, str) for value in columns[texts[0]]) or plain(texts[0]) in TEXT_FIELDS
    return Choice("text", (texts[0],)) if is_text else None


def _prompt_and_answer(
    columns: dict[str, list[Any]], names: Collection[str], prompt: str, answer: str
) -> Choice | None:
    if plain(prompt) == "instruction":  # Alpaca and Dolly. Alpaca's `text` is the other fields again.
        extra = tuple(_among(names, ("input", *CONTEXT_FIELDS)))
        choice = Choice("instructions", (answer,), (prompt, *extra), optional=extra)
        accounted = [*choice.used, *_among(columns, ("text", *SYSTEM_FIELDS))]
    else:  # a `prompt` may hold its context already, which a question never does
        extra = tuple(_among(names, CONTEXT_FIELDS)) if plain(prompt) != "prompt" else ()
        choice = Choice("rows", (answer,), (*extra, prompt), optional=extra)
        accounted = list(choice.used)
    others = [name for name in columns if name not in accounted and not ABOUT_THE_ROW.fullmatch(plain(name))]
    prose = [name for name in others if any(" " in str(value).strip() for value in columns[name])]
    return None if _among(others, _ESSENTIAL) or (prose and plain(prompt) != "prompt") else choice


def require_no_surprise(record: Record, choice: Choice) -> None:
    """A field that no row of the sample filled would have changed the choice."""
    for name in record.keys() - choice.weighed if choice.weighed else ():
        if plain(name) in (*_ESSENTIAL, *CHAT_FIELDS) and not is_blank(record[name]):
            raise UserError(f"{name!r} is filled here and in none of the first rows, which choose the fields")


def as_text(value: Any, name: str) -> str:
    """Numbers in JSON and CSV arrive as they were spelt. Those of Parquet have no spelling to keep."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return np.format_float_positional(value, trim="0") if isinstance(value, float) else json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, list) and not is_chat(value):
        return "\n".join(value) if are_texts(value) else _as_json(value, name)
    raise UserError(f"{name!r} is not text")


def are_texts(items: list[Any]) -> bool:
    return set(map(type, items)) == {str}  # a Numeral is no text


def _as_json(value: Any, name: str) -> str:
    """As json.dumps writes it, but with each number as it was spelt."""
    if isinstance(value, list):
        return f"[{', '.join(_as_json(item, name) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_json(k, name)}: {_as_json(v, name)}' for k, v in value.items())}}}"
    if value is None or type(value) is str:
        return json.dumps(value, ensure_ascii=False)
    return as_text(value, name)


@functools.lru_cache(maxsize=8)
def _template_pieces(template: str) -> list[tuple[str, list[str]]]:
    """Each literal text, and the path to the value after it, as in {field[0].key}. No code is run."""
    if "\n" not in template:  # a shell passes \n on as two characters
        template = template.replace("\\n", "\n")
    with suppress(ValueError):
        parsed = list(string.Formatter().parse(template))
        pieces = [(text, re.findall(r"[^.\[\]]+", name or "")) for text, name, _, _ in parsed]
        only_names = not any(name == "" or spec or conversion for _, name, spec, conversion in parsed)
        if only_names and any(path for _, path in pieces):
            return pieces
    raise UserError("prompt_template is not valid; name fields as in 'Q: {question} A:', and double a brace")


def fields_in(template: str) -> list[str]:
    return list(dict.fromkeys(path[0] for _, path in _template_pieces(template) if path))


def fill(template: str, values: list[Any]) -> str:
    """`values` are those of `fields_in(template)`. A list is written with one item on each line."""
    by_name, written = dict(zip(fields_in(template), values, strict=True)), []
    for text, path in _template_pieces(template):
        value: Any = by_name if path else ""
        for step in path:
            try:
                value = value[int(step)] if isinstance(value, list) else value[step]
            except (ValueError, LookupError, TypeError):
                raise UserError(f"there is no {'.'.join(path)!r} for prompt_template") from None
        items = value if isinstance(value, list) else [value]
        written += [text, "\n".join("" if item is None else as_text(item, ".".join(path)) for item in items)]
    return "".join(written)
