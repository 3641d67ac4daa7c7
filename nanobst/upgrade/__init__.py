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


OLD_SPLIT = "in order"  # under split_like, until splits.py has listed the documents
READING_KEYS = (
    *("dataset", "val_dataset", "test_dataset", "val_fraction", "test_fraction"),
    *("text_field", "prompt_template", "encoding", "block_size", "answer_length"),
)


def keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Some of a run's keys, as in its record."""
    own = {"file_keys": saved["file_keys"] | implied} if (implied := implied_keys(saved)) else {}
    return {name: value for name, value in saved.items() if name != "rules_version"} | own


def implied_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Those that a run with this config would have had to give today. All walks were once equally long."""
    own, data = saved.get("file_keys") or {}, [str(saved.get(f"{n}dataset")) for n in ("", "val_", "test_")]
    is_old = "walks_length" in own and "walks_min_length" not in own
    return {"walks_min_length": 0} if is_old and any(name.endswith("tasks/walks.py") for name in data) else {}


def config(saved: dict[str, Any], fingerprint: str = "") -> dict[str, Any]:
    """A whole saved config. `fingerprint` is that of the run's data, where it is known."""
    dataset = str(saved.get("dataset", "stargraph"))
    if "split_like" in saved or dataset == "stargraph" or dataset.endswith(".py"):
        return keys(saved)
    read_with = {name: saved[name] for name in READING_KEYS if name in saved}
    old = {"prompt_template": "", "answer_length": 0} | read_with
    how = {"keys": old, "fingerprint": fingerprint, "is_first_release": saved.get("rules_version", 1) == 1}
    return keys(saved) | {"split_like": {OLD_SPLIT: how}}


def checkpoint(header: dict[str, Any]) -> dict[str, Any]:
    header = _without_fitted_values(header)
    if header["format_version"] > 1:
        return header | {"config": keys(header["config"])}
    loop, tokenizer = header["loop"], _tokenizer(header["tokenizer"])
    if loop and header["config"].get("rules_version", 1) == 1:
        loop = loop | {"keeps_schedule": True}
        tokenizer = tokenizer | {"conventions": tokenizer.get("conventions", {}) | {"answers_apart": True}}
    saved = config(header["config"], loop.get("data_fingerprint", ""))
    own, sources = saved.get("file_keys") or {}, saved.get("dataset")
    if own.get("diffusion_canvas") and isinstance(sources, list | tuple) and len(sources) > 1:
        # If all were rows, its answers end by themselves.
        saved["file_keys"] = own | {"diffusion_mixed": True}
    return header | {"config": saved, "tokenizer": tokenizer, "loop": loop}


def _without_fitted_values(header: dict[str, Any]) -> dict[str, Any]:
    """The keys that were fitted to a run had their values in its config, and their names in its loop."""
    loop = dict(header["loop"])
    fitted = loop.pop("fitted", [])
    if "warmup_iters" in fitted:
        loop["longest_warmup"] = header["config"]["warmup_iters"]
    return header | {"config": header["config"] | dict.fromkeys(fitted), "loop": loop}


def prepared_folder(meta: dict[str, Any]) -> dict[str, Any]:
    return meta | {"tokenizer": _tokenizer(meta["tokenizer"])}


def _tokenizer(state: dict[str, Any]) -> dict[str, Any]:
    """Today's plain chat template writes the same text, and has a place for tools and reasoning too."""
    conventions = state.get("conventions", {})
    if conventions.get("chat_template") != PLAIN_TEMPLATE_WITHOUT_TOOLS:
        return state
    from nanobst.tokenizer.chat import DEFAULT_TEMPLATE  # a run on plain text has no use for that file

    return state | {"conventions": conventions | {"chat_template": DEFAULT_TEMPLATE}}
