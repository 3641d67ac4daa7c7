"""Print samples on stdout as they are written: as text, or as JSON Lines."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable

from nanobst.sampling.generation import Filled, Sample

SEPARATOR = "\n" + "-" * 15 + "\n"  # nanoGPT's
JSON_FIELDS = ("prompt", "goal", "tokens", "generated", "score")
PROMPT_STYLE, GOAL_STYLE, PLAIN = "\x1b[1m", "\x1b[36m", "\x1b[0m"  # bold, cyan
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, style: str = "") -> None:
    """Write at once. What the console has no character for comes out as an escape such as \\xe9."""
    if text and sys.stdout.isatty():
        # These would drive the terminal.
        text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
        if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = style + text + PLAIN
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def print_stream(events: Iterable[str | Sample], prompt: str, as_json: bool) -> list[Sample]:
    """Returns the samples that it printed."""
    begun, samples = False, []
    for event in events:
        if isinstance(event, Sample):
            samples.append(event)
        if as_json:
            if isinstance(event, Sample):
                fields = {name: getattr(event, name) for name in JSON_FIELDS}
                fields |= {} if event.reaches_goal is None else {"reaches_goal": event.reaches_goal}
                show(json.dumps(fields | ({"score": None} if math.isnan(event.score) else {})) + "\n")
        elif isinstance(event, Sample):
            show(event.goal, GOAL_STYLE)
            show(SEPARATOR)
            begun = False
        else:
            if not begun:  # not sooner, or a progress bar would run into it
                show(prompt, PROMPT_STYLE)
            show(event)
            begun = True
    return samples


def print_filled(filled: Filled, as_json: bool) -> None:
    if as_json:
        return show(json.dumps({"text": filled.text, "gaps": filled.gaps}) + "\n")
    for piece, gap in zip(filled.pieces, [*filled.gaps, SEPARATOR], strict=True):
        show(piece, PROMPT_STYLE)
        show(gap)
