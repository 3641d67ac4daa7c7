"""One record of a file as a text, a prompt with its answers, or a chat."""

from typing import Any, NamedTuple

from nanobst.errors import UserError
from nanobst.ingest import chats, fields
from nanobst.ingest.fields import Choice, Record, as_text, is_blank, listed, plain
from nanobst.tokenizer.base import EOS
from nanobst.tokenizer.turns import REASONING


class Example(NamedTuple):
    prompt: str  # of a chat: the turn that its last answer follows
    answers: list[str]  # each is right, and the first is trained on
    key: str  # examples with the same key stay in one split
    messages: list[chats.Message] | None = None
    tools: list[Any] | None = None
    unwanted: str = ""  # why it is not to be learnt, in words that follow a count of rows


def text_of(record: Record, choice: Choice) -> str:
    value = needed(record, choice.main[0])
    return "" if value == [] else as_text(value, choice.main[0])


def example_of(record: Record, choice: Choice) -> Example:
    if choice.kind == "chats":
        example = chat_example(record, choice, _turns(record, choice.main))
    else:
        example = answered_prompt(record, choice)
    for name, value in record.items():  # the rows that made the choice may have lacked these
        if plain(name) in fields.TOOL_FIELDS and choice.has_chats and not is_blank(value):
            example = example._replace(tools=chats.tools_in(value, record[choice.main[0]]))
        is_label = plain(name) in fields.LABEL_FIELDS and name not in (*choice.prompt, *choice.left_out)
        if is_label and choice.heeds_labels and chats.truth(value) is False:
            example = example._replace(unwanted=f"their {name!r} is false, which marks a bad answer")
    return example


def _turns(record: Record, names: tuple[str, ...]) -> list[chats.Message]:
    """Of a chat, or of a prompt and its completion. Either of those may be a text, and only the second is learnt."""

    def half(name: str, role: str) -> list[chats.Message]:
        value = needed(record, name)
        if len(names) == 2 and not chats.as_turns(value):
            return [{"role": role, "content": as_text(value, name)}]
        return chats.messages_in(value, name)

    completion = half(names[-1], "assistant")
    prompt = half(names[0], "user") if len(names) == 2 else []
    if completion[: len(prompt)] == prompt:  # some completions repeat their prompt
        completion = completion[len(prompt) :]
    elif completion[0]["role"] != "assistant" and not chats.as_turns(record[names[0]]):  # a whole chat
        prompt = []
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + completion


def answered_prompt(record: Record, choice: Choice) -> Example:
    if choice.template:
        prompt, lists = fields.fill(choice.template, [record.get(name) for name in choice.prompt]), []
    else:
        names = [n for n in choice.prompt if n not in choice.optional or not is_blank(record.get(n))]
        prompt = "\n\n".join(as_text(needed(record, name), name) for name in names)
        lists = [plain(name) for name in names if isinstance(record[name], list)]
    asks_in_a_list = any(name not in fields.CONTEXT_FIELDS for name in lists)
    answers = _answers(needed(record, choice.main[0]), choice.main[0], asks_in_a_list)
    if choice.kind == "instructions":
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[0]}]
        return chat_example(record, choice, turns)._replace(answers=answers)
    prompt = prompt.removeprefix(EOS)
    return Example(prompt, [answer.removesuffix(EOS) for answer in answers], prompt.rstrip(" "))


def needed(record: Record, name: str) -> Any:
    if name not in record:
        raise UserError(f"there is no {name!r}, only {listed(record)}")
    return record[name]


def _answers(value: Any, name: str, asks_in_a_list: bool) -> list[str]:
    """A flat list holds several right answers, unless it answers a list, as in sorting."""
    spans = value if isinstance(value, list) else []
    if isinstance(value, dict) and "text" in value:  # SQuAD's two forms
        value = value["text"]
    elif spans and all(isinstance(span, dict) and "answer_start" in span for span in spans):
        value = [needed(span, "text") for span in spans]
    if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
        return [as_text(value, name)]
    if asks_in_a_list and not fields.are_texts(value):
        return [as_text(value, name)]
    if asks_in_a_list and value[1:] and plain(name) != "answers":
        raise UserError(
            f"{name!r} may be one answer's lines or several right answers, as the prompt is a list too "
            "(join the lines with \\n, or call the field 'answers')"
        )
    if not value:
        raise UserError(f"{name!r} is an empty list")
    return list(dict.fromkeys(as_text(answer, name) for answer in value))


def chat_example(record: Record, choice: Choice, messages: list[chats.Message]) -> Example:
    systems = [name for name in choice.optional if plain(name) in fields.SYSTEM_FIELDS]
    filled = [name for name in systems if not is_blank(record.get(name))]
    if filled and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text(record[filled[0]], filled[0])}, *messages]
    answered = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if not answered:
        raise UserError("this chat has no turn of the assistant's to learn")
    wanted = [n for n in answered if messages[n].get("weight") != 0]
    texts, last = [message["content"] for message in messages], (wanted or answered)[-1]
    # Chats that open alike, such as the beginnings of one long chat, stay in one split.
    first = next((n for n in answered if n and messages[n - 1]["role"] == "user"), answered[-1])
    example = Example(texts[last - 1] if last else "", [texts[last]], "\n".join(texts[:first]), messages)
    return example if wanted else example._replace(unwanted="each of their answers has the weight 0")


def omission(example: Example, lost: set[str]) -> tuple[bool, str]:
    """Whether to keep a row of which the template has `lost` these parts, and what to say of such rows."""
    if needed := lost - {REASONING}:  # its answers may depend on anything else
        what = " or ".join(sorted(needed))
        fix = "start from a model whose template has one, or write that into the turns' text"
        return False, f"rows are left out: the chat template has no place for {what}; {fix}"
    if example.unwanted:
        return False, f"rows are left out: {example.unwanted}"
    return True, "chats lose reasoning, for which the chat template has no place" if lost else ""
