"""Generate, chat, fill in and plan with a trained or imported model.

    python sample.py [--out_dir=D | --checkpoint=P | --init_from=gpt2] [--start=TEXT] [--goal=TEXT] [--key=V]
    python sample.py --out_dir=D --template="Tom ___ the ball. ___ The end." [--length=N]
    python sample.py --out_dir=D --prompts=FILE [--json]
    python sample.py --out_dir=D --chat [--start=QUESTION | --interactive]

Samples go to stdout and all else to stderr. docs/sampling.md explains the modes.
"""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, run_script, say
from nanobst.keys import key, keys_of
from nanobst.overrides import read_overrides
from nanobst.prelude import before_imports
from nanobst.sampling.decoding import Decoding, ModelKeys


@dataclass(frozen=True)
class Request(Decoding):
    """The keys that may change from one prompt to the next."""

    start: str = key("", "the prompt, or FILE:path; left out, one to suit the model", heading="What to write")
    goal: str = key("", "the ending to write toward, or FILE:path")
    encoding: str = key("", "encoding of a file that is neither UTF-8 nor marked by a BOM")
    num_samples: int | None = key(None, "for each prompt; None = 1, or 10 draws for one plain prompt", 1)
    token_healing: bool = key(True, "a token may reach across the prompt's end and the goal's start")
    json: bool = key(False, "print one JSON object per sample")
    chat: bool = key(False, "a prompt is a question, put to the model through its chat template")
    system: str = key("", "the chat's system prompt, or FILE:path")
    tools: str = key("", "the tools that the chat may call, as a JSON list of schemas, or FILE:path")


@dataclass(frozen=True)
class _Prompts(Request):
    prompts: str = key("", "a file of prompts, one a line or as JSON Lines; they are answered in batches")
    prompt_template: str = key("", "makes each of those from its row's fields, as in 'Q: {question} A:'")
    interactive: bool = key(False, "keep the model loaded and read a prompt from each line of stdin")
    template: str = key("", "a text whose gaps, each marked ___, are to be filled; or FILE:path")


@dataclass(frozen=True)
class Settings(ModelKeys, _Prompts):
    out_dir: str = key("", "a run folder, for its best checkpoint; left out, out or else the newest run here")
    checkpoint: str = key("", "a checkpoint: ours, nanoGPT's or microsoft/BST's")
    init_from: str = key("resume", "resume (use out_dir), gpt2*, hf:NAME_OR_FOLDER or a path")
    compile: bool = key(False, "torch.compile each block's MLP")


if __name__ == "__main__":
    before_imports(Settings, __doc__)

from nanobst.api import Model, Sample, load
from nanobst.checkpoint import run_folder
from nanobst.sampling.printing import print_filled, print_stream
from nanobst.sampling.prompts import default_texts, read_prompts, read_text_argument
from nanobst.sampling.writing_task import check_request, decodes_itself, takes_goal


def find_source(settings: Settings) -> str:
    imported = "" if settings.init_from == "resume" else settings.init_from
    if settings.checkpoint and imported:
        raise UserError("checkpoint and init_from both name a model; give one of them")
    if named := settings.checkpoint or imported or settings.out_dir:
        return named
    newest = Path("out") if run_folder.holds_a_run(Path("out")) else run_folder.newest_run(Path())
    if newest is None:
        raise UserError(
            "there is no run here; train one, or give --out_dir, --checkpoint or --init_from=gpt2"
        )
    say(f"sampling from {newest}")
    return str(newest)


def _decoding_keys(request: Request) -> dict[str, Any]:
    return {name: getattr(request, name) for name in (*keys_of(Decoding), "token_healing")}


def _stream(model: Model, request: Request, start: Any, goal: Any, count: int) -> Iterator[str | Sample]:
    system, tools = (read_text_argument(text, request.encoding) for text in (request.system, request.tools))
    keys = _decoding_keys(request) | {"chat": request.chat, "system": system, "tools": tools}
    return model.stream(start, goal, request.num_samples or count, progress=True, **keys)


def answer(model: Model, request: Request, start: Any, goal: str, count: int) -> list[Sample]:
    """Print the samples as they are written. In a chat, `start` may be the conversation so far."""
    events = _stream(model, request, start, goal, count)
    samples = print_stream(events, "" if request.chat else start, request.json)
    if passes := sum(sample.passes for sample in samples):
        say(f"{sum(len(sample.tokens) for sample in samples) / passes:.2f} tokens a pass")
    return samples


def _answer_file(model: Model, settings: Settings, goal: str) -> None:
    path = Path(settings.prompts.removeprefix("FILE:")).expanduser()
    prompts = read_prompts(path, settings.encoding, settings.chat, settings.prompt_template, model.config)
    starts, goals = [prompt.start for prompt in prompts], [prompt.goal or goal for prompt in prompts]
    for sample in _stream(model, settings, starts, goals, 1):
        if isinstance(sample, Sample):
            shown = sample.prompt + "\n" if settings.chat else sample.prompt
            print_stream([sample.generated, sample], shown, settings.json)


def converse(model: Model, request: Request, goal: str, first: str = "") -> None:
    """Answer `first`, then each line of stdin. A mistake, or Ctrl-C during an answer, costs only that line."""
    history: list[dict[str, str]] = []  # of a chat

    def respond(text: str) -> None:
        if not request.chat:
            answer(model, request, text, goal, 1)
        elif text.strip():
            asked = [*history, {"role": "user", "content": text}]
            reply = answer(model, request, asked, goal, 1)[0].generated
            history[:] = [*asked, {"role": "assistant", "content": reply}]

    if first:
        respond(first)
    example = "--system='Be brief.', which starts a new chat" if request.chat else "--goal='The end.'"
    say(f"Type a prompt, or keys such as {example}. Ctrl-D ends.")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        line = line.rstrip("\r\n")
        try:
            if line.startswith("--"):
                given = read_overrides(Request, _split(line), "Keys for the prompts that follow:")
                changed = replace(request, **given)
                new_goal = read_text_argument(changed.goal, changed.encoding) if "goal" in given else goal
                check_request(model.network, changed, bool(new_goal))
                request, goal = changed, new_goal
                if "system" in given or "chat" in given:
                    history.clear()
                if "start" not in given:
                    continue
                line = given["start"]
            respond(read_text_argument(line, request.encoding))
            request = replace(request, seed=(request.seed + 1) % 2**63)  # the same prompt gets a new answer
        except UserError as error:
            say(f"error: {error}")
        except KeyboardInterrupt:
            say("")
        except SystemExit:  # --help has been printed
            continue


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError:
        raise UserError("this line has an unclosed quote; close it") from None
    if stray := [word for word in words if not word.startswith("--")]:  # it would be run as a config file
        raise UserError(f"{stray[0]} is not a key; write --key='a value'")
    return words


def _check_together(settings: Settings) -> None:
    if settings.prompts and (settings.start or settings.interactive):
        raise UserError("prompts answers a whole file; drop start and interactive, or drop prompts")
    others = [name for name in ("start", "goal", "prompts", "interactive", "chat") if getattr(settings, name)]
    if settings.template and others:
        raise UserError(f"a template holds the whole text; drop {' and '.join(others)}, or drop template")
    if settings.prompt_template and not settings.prompts:
        raise UserError("prompt_template is for the rows of a file; name one with --prompts")
    if (settings.system or settings.tools) and not settings.chat:
        raise UserError("a system prompt or tools belong to a chat; add --chat")


def main(argv: list[str]) -> None:
    given = read_overrides(Settings, argv, __doc__)
    settings = Settings(**given)
    _check_together(settings)
    texts = settings.start, settings.goal, settings.template
    start, goal, template = (read_text_argument(text, settings.encoding) for text in texts)
    model = load(find_source(settings), compile=settings.compile, **settings.loading())
    check_request(model.network, settings, bool(goal))
    if settings.template:
        if settings.template.startswith("FILE:"):
            template = template.rstrip("\n")  # an editor ends its last line, which is no part of the goal
        for filled in model.fill(template, settings.num_samples or 1, **_decoding_keys(settings)):
            print_filled(filled, settings.json)
        return
    if model.tokenizer.conventions.chat_template and "chat" not in given:
        say("this model has a chat template, which --chat would use; --chat=False hides this line")
    if settings.prompts:
        return _answer_file(model, settings, goal)
    if settings.interactive or (settings.chat and not start):
        return converse(model, settings, goal, start)

    if not start and not goal:
        default_start, default_goal = default_texts(model.tokenizer, model.config, settings)
        start, goal = "" if "start" in given else default_start, "" if "goal" in given else default_goal
    # A model that cannot see its goal weighs many draws for each sample.
    is_slow = goal and not (takes_goal(model.network) or decodes_itself(model.network))
    one_is_enough = settings.searches or settings.temperature == 0 or settings.chat or is_slow
    answer(model, settings, start, goal, 1 if one_is_enough else 10)


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower rollout_batch_size or max_new_tokens")
