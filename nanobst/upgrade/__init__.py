"""Bring what an earlier release stored to today's form, as it is opened. No other code knows of those releases.

This file upgrades plain data. splits.py finds what a run held out, and grids.py reads compare.py's folders.
"""

from typing import Any

PLAIN_TEMPLATE_WITHOUT_TOOLS = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + (message.content or '') }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def keys(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved config, or the keys in a run's record."""
    return {name: value for name, value in saved.items() if name != "rules_version"}


def checkpoint(header: dict[str, Any]) -> dict[str, Any]:
    loop = header["loop"]
    if header["format_version"] == 1 and loop and header["config"].get("rules_version", 1) == 1:
        loop = loop | {"keeps_schedule": True}
    return header | {
        "config": keys(header["config"]),
        "tokenizer": _tokenizer(header["tokenizer"]),
        "loop": loop,
    }


def prepared_folder(meta: dict[str, Any]) -> dict[str, Any]:
    return meta | {"tokenizer": _tokenizer(meta["tokenizer"])}


def _tokenizer(state: dict[str, Any]) -> dict[str, Any]:
    """Today's plain chat template writes the same text, and has a place for tools and reasoning too."""
    from nanobst.tokenizer.chat import DEFAULT_TEMPLATE  # reading a config must not import NumPy

    conventions = state.get("conventions", {})
    if conventions.get("chat_template") != PLAIN_TEMPLATE_WITHOUT_TOOLS:
        return state
    return state | {"conventions": conventions | {"chat_template": DEFAULT_TEMPLATE}}
