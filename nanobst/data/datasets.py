"""Turn the dataset keys of a config into splits that give batches."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nanobst._text import escaped
from nanobst.config import Config
from nanobst.data import dataset_keys, holdout, prepared
from nanobst.data.answers import check_for, for_decoded_rows, load_checker
from nanobst.data.corpus import Corpus
from nanobst.data.fim import Fim
from nanobst.data.holdout import Fractions
from nanobst.data.prepared import Part
from nanobst.data.sources import characters_in, choose_tokenizer, find_corpora
from nanobst.data.splits import SHORT_ANSWER_TOKENS, Chain, Mixture, Rows, Split, Windows
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say
from nanobst.tokenizer.kinds import CharTokenizer, Tokenizer

if TYPE_CHECKING:
    from nanobst.tasks.task import Task

WHOLE = "whole"  # in place of a split's name: every row and token, in order
SHOWN_SPANS, SHOWN_CHARS = 8, 120  # of the row that a run shows; the characters at each end of a span


@dataclass
class Dataset:
    tokenizer: Tokenizer
    train: Split
    val: Split
    test: Split | None = None
    required: dict[str, Any] = field(default_factory=dict)  # config keys that the data decides
    defaults: dict[str, Any] = field(default_factory=dict)  # keys it suggests, unless the user set them
    description: str = ""  # a few lines for the user: what was read, and one training row
    items: dict[str, np.ndarray] = field(default_factory=dict)  # each split's documents and rows, if known
    overlaps: Counter[str] = field(default_factory=Counter)  # how many each held-out split took from training
    checker: Callable[..., bool] | None = None  # the training task's check, or else that of --checker

    @property
    def fingerprint(self) -> str:
        """Tells different data on resume. It does not depend on where the files are."""
        return digest(self.train.fingerprint, self.val.fingerprint)


def load_dataset(config: Config, tokenizer: Tokenizer | None = None, may_grow: bool = False) -> Dataset:
    """`tokenizer` is a checkpoint's: raw text is prepared with it, and prepared data must fit it."""
    # 1. Find each split's task or files, and their tokenizer.
    tasks, corpora = _open_tasks(config), {}
    for split, key in dataset_keys.DATA_KEY.items():
        if split not in tasks and (getattr(config, key) or split == "train"):
            corpora[split] = find_corpora(getattr(config, key), config, split)
    everything, is_new = [corpus for own in corpora.values() for corpus in own], tokenizer is None
    if may_grow and isinstance(tokenizer, CharTokenizer):
        chars = characters_in(everything, config).union(*(task.characters() for task in tasks.values()))
        tokenizer = tokenizer.with_more(chars, eos=bool(tasks) or config.needs_eos)
    if "train" in tasks:
        tokenizer = tasks["train"].tokenizer(tokenizer)
    tokenizer = copy.copy(choose_tokenizer(everything, config, tokenizer))

    # 2. Open the files, preparing raw ones.
    fractions, required = Fractions(config.val_fraction, config.test_fraction), dict[str, Any]()
    if config.split_like:
        from nanobst.upgrade.splits import like_earlier_run

        train = corpora.get("train", [])
        fractions, required["split_like"] = like_earlier_run(config, tokenizer, train, load_dataset)
    parts = _open_files(corpora, tokenizer, fractions, config)
    if "val" not in parts and "val" not in tasks:
        raise UserError("val_fraction=0 leaves nothing to validate on; raise it, or give a val_dataset")

    # 3. The task behind the training rows, be they generated or in its own files, settles the config.
    owner, has_documents = tasks.get("train"), True
    if not owner and parts["train"][0].has_graphs:
        owner = _open_task("stargraph", config)
    if not owner:
        tokenizer, has_documents = _for_sampling(tokenizer, parts["train"], config, is_new)
    fim = None
    if config.gpt_mode == "fim":
        is_text = [task.has_documents for task in tasks.values()] + [c.layout == "text" for c in everything]
        if not all(is_text):
            raise UserError("gpt_mode='fim' rearranges running text, and this data has prompts; drop it")
        if config.block_size < 3:
            raise UserError("gpt_mode='fim' adds two tokens to a window; use block_size=3 or more")
        tokenizer = tokenizer.with_fim()
        fim = Fim(eos_of(config, tokenizer), tokenizer.plain_size, config.goal_range, has_documents)
    generated = {split: task.split(split, tokenizer) for split, task in tasks.items()}

    # 4. Whatever is held out leaves training. A task keeps its own splits apart by itself.
    others = {split: task for split, task in tasks.items() if task is not tasks.get("train")}
    hashes = {split: task.keys(generated[split], tokenizer) for split, task in others.items()}
    held_out = {split: prepared.as_items([0] * len(own or []), own or []) for split, own in hashes.items()}
    held_out |= {split: _items(own) for split, own in parts.items() if split != "train"}
    overlaps: Counter[str] = Counter()
    compares_ids = None in hashes.values()  # a task that makes ids has no texts to hash
    if "train" in parts:
        left = [holdout.drop_held_out(part, held_out, overlaps) for part in parts["train"]]
        if overlaps.total() and not config.eval_only:
            parts["train"] = list(map(_not_empty, left))
    elif held_out:
        all_hashes = {own for items in held_out.values() for own in items["hash"].tolist()}
        compares_ids |= not tasks["train"].leave_out(all_hashes, tokenizer)

    # 5. Cut the tokens into windows or rows.
    for split, own_parts in parts.items():
        if not (owner and own_parts[0].has_graphs):
            parts[split] = [_fitted(part, split, config.block_size) for part in own_parts]
    grade_eos = bool(owner) or not _has_answer_length(parts["train"], config)
    splits = _as_splits(parts, config, tokenizer, grade_eos, fim) | generated

    settings, defaults = owner.settings(splits) if owner else ({}, _defaults(parts["train"]))
    required |= settings | ({"document_mask": False} if any(own.holds_eos for own in splits.values()) else {})
    dataset = Dataset(tokenizer, splits["train"], splits["val"], splits.get("test"), required, defaults)
    dataset.items, dataset.overlaps = held_out | {"train": _items(parts.get("train", []))}, overlaps
    if "train" in tasks:
        dataset.checker = tasks["train"].checker(tokenizer)
    else:
        dataset.checker = _checker(parts["train"][0], tokenizer, config)
    dataset.description = _description(dataset, parts, config)
    if compares_ids and dataset.train.has_answers:
        to_avoid = [splits[split] for split in held_out]
        dataset.train = holdout.Redrawn(dataset.train, to_avoid, eos_of(config, tokenizer))
    return dataset


def load_whole(config: Config, tokenizer: Tokenizer) -> Split:
    """All of `config.dataset` in its own order, whatever its files are named. Of a task: its val split."""
    if dataset_keys.is_task(config.dataset):
        task = _open_task(config.dataset, config)
        return task.split("val", task.tokenizer(tokenizer))
    corpora = find_corpora(config.dataset, config, WHOLE)
    tokenizer = choose_tokenizer(corpora, config, tokenizer)
    parts = [
        _fitted(_labelled(part, corpus, config.block_size), WHOLE, config.block_size)
        for corpus in corpora
        for part in corpus.open(tokenizer, Fractions()).values()
    ]
    for line in _how_read(parts):
        say(f"data: {line}")
    return _as_splits({WHOLE: parts}, config, tokenizer, grade_eos=not config.answer_length, fim=None)[WHOLE]


def eos_of(config: Config, tokenizer: Tokenizer) -> int:
    eos_id = config.eos_id if config.eos_id >= 0 else tokenizer.eos_id
    if eos_id < 0 and config.needs_eos:
        raise UserError("this model needs an EOS, and the data has none; set eos_id, even to an unused id")
    return eos_id


def _checker(part: Part, tokenizer: Tokenizer, config: Config) -> Callable[..., bool] | None:
    check = load_checker(config)
    if check is None or part.rows is None or not part.texts or part.meta.get("has_chats"):
        return check
    return for_decoded_rows(check, tokenizer, *part.texts.of(int(part.rows[0]["start"]))[:2])


def _open_task(value: str, config: Config, key: str = "dataset") -> "Task":
    from nanobst.tasks.task import open_task  # a run on files never loads this

    return open_task(value, config, key)


def _open_tasks(config: Config) -> dict[str, "Task"]:
    """The task of each split that is generated. The training one also gives the splits that have no key."""
    has_test = config.test_dataset or config.test_fraction or config.test_keys
    tasks: dict[str, Task] = {}
    for split in prepared.SPLITS if has_test else ("train", "val"):
        (value, key), own = dataset_keys.source_of(config, split), dataset_keys.for_split(config, split)
        if dataset_keys.is_task(value):
            is_known = "train" in tasks and value == config.dataset and own == config
            tasks[split] = tasks["train"] if is_known else _open_task(value, own, key)
    return tasks


def _open_files(
    corpora: dict[str, list[Corpus]], tokenizer: Tokenizer, fractions: Fractions, config: Config
) -> dict[str, list[Part]]:
    """The training data also gives the splits that no key names."""
    named = [split for split, key in dataset_keys.DATA_KEY.items() if getattr(config, key)]
    parts: dict[str, list[Part]] = {}
    for role, own in corpora.items():
        for corpus in own:
            found = corpus.open(tokenizer, fractions.unless_in(named) if role == "train" else Fractions())
            if role != "train":
                found = {role: found.get(role, found.get("val", found["train"]))}
            for split, part in found.items():
                if split == role or split not in named:
                    parts.setdefault(split, []).append(_labelled(part, corpus, config.block_size))
    return parts


def _labelled(part: Part, corpus: Corpus, block_size: int) -> Part:
    """Its fingerprint and its weight are those of the data as it was read, before any is left out or cut."""
    count = len(part)
    if part.rows is not None and not part.has_graphs:
        count = int(np.count_nonzero(part.rows["length"] <= block_size + 1))
    sequences = (count - 1) // block_size if part.rows is None else count
    fingerprint = digest(part.tokens.fingerprint(), part.checksum, count)
    return replace(part, name=corpus.name, weight=corpus.weight or max(sequences, 1), fingerprint=fingerprint)


def _items(parts: list[Part]) -> np.ndarray:
    return np.concatenate([np.empty(0, prepared.ITEM), *(part.items for part in parts)])


def _not_empty(part: Part) -> Part:
    if len(part) <= (part.rows is None):  # a text keeps one EOS
        raise UserError(f"all of {part.name} is held out, which leaves nothing to train on; add other data")
    return part


def _for_sampling(
    tokenizer: Tokenizer, train: list[Part], config: Config, is_new: bool
) -> tuple[Tokenizer, bool]:
    """The tokenizer with what a sampler needs to begin a text as training does, and whether there are documents."""
    eos_id = eos_of(config, tokenizer)
    has_documents = any((part.tokens.sample() == eos_id).any() for part in train)
    if "opening" in train[0].meta:
        tokenizer.prompt_prefix = list(train[0].meta["opening"])
    elif has_documents or is_new:
        tokenizer.prompt_prefix = [eos_id] if has_documents else []
    has_rows = any(part.texts and not part.meta.get("has_chats") for part in train)
    if has_rows and not tokenizer.conventions.answers_apart:
        tokenizer = tokenizer.with_conventions(writes_own_space=True)
    if tokenizer.conventions.pretrained and has_documents:
        tokenizer = tokenizer.with_conventions(has_documents=True)
    return tokenizer, has_documents


def _fitted(part: Part, split: str, block_size: int) -> Part:
    """Training leaves out the rows that are too long. A held-out one is scored in windows, whatever the block_size."""
    if part.rows is None or not len(part) or (needed := part.rows["length"] - 1).max() <= block_size:
        return part
    count = f"{np.count_nonzero(needed > block_size):,} of the {len(needed):,} {'' if split == WHOLE else f'{split} '}"
    news = f"{count}rows of {part.name} are longer than block_size={block_size}"
    if split == "train" and needed.min() > block_size:
        raise UserError(f"{news}; raise it to {needed.max()}")
    fate = "left out" if split == "train" else "read a window at a time"
    say(f"{news} and are {fate}; block_size={needed.max()} would fit them all")
    if split == "train":
        return part[needed <= block_size]

    # Each scored token stays scored once. The last window asks for the answer, if that fits in it.
    windows, asks = [], []
    for start, answer, length in part.rows.tolist():
        is_scored = np.arange(length) >= answer if part.scored is None else part.scored[start:][:length]
        end = length if length <= block_size + 1 else int(np.flatnonzero(is_scored)[-1]) + 1
        fits = end <= block_size + 1 or not is_scored[end - block_size - 1 : end].all()
        for stop in range(end, answer, -block_size):
            first = max(stop - block_size - 1, 0)
            if is_scored[first + 1 : stop].any():
                windows.append((start + first, int(is_scored[first + 1 : stop].argmax()) + 1, stop - first))
                asks.append(fits and stop == end)
    return replace(part, rows=np.array(windows, prepared.ROW), asks=np.array(asks))


def _has_answer_length(train: list[Part], config: Config) -> bool:
    for part in train if config.answer_length else ():
        lengths = None if part.rows is None else part.rows["length"] - part.rows["answer"] - 1
        if lengths is None or part.meta.get("has_chats") or (lengths != config.answer_length).any():
            found = "none" if lengths is None else f"{lengths.min()} to {lengths.max()} tokens"
            raise UserError(
                f"answer_length={config.answer_length} is not true of {part.name}, whose answers are {found}; drop it"
            )
    return config.answer_length > 0


def _defaults(train: list[Part]) -> dict[str, Any]:
    indexes = [part.rows for part in train]
    short = all(r is not None and (r["length"] - r["answer"]).max() <= SHORT_ANSWER_TOKENS for r in indexes)
    return {"bst_pairs_per_token": 0} if short else {}


def _as_splits(
    parts: dict[str, list[Part]], config: Config, tokenizer: Tokenizer, grade_eos: bool, fim: Fim | None
) -> dict[str, Split]:
    indexes = [part.rows for own in parts.values() for part in own if part.rows is not None]
    width = max((int(rows["length"].max(initial=0)) for rows in indexes), default=0)
    eos_id = eos_of(config, tokenizer)

    def as_split(name: str, part: Part, is_checked: bool) -> Split:
        split: Split
        if part.rows is None:
            padding = max(eos_id, 0) if name == WHOLE else None
            split = Windows(part.tokens, config.block_size, config.shift_windows, fim, padding)
        else:
            split = Rows(part, width, eos_id, grade_eos and not part.has_graphs)
        if split.size < 1:
            more = "add data" if name in ("train", WHOLE) else f"raise {name}_fraction or add data"
            raise UserError(
                f"the {name} split of {part.name} has {len(part):,} tokens, and one window needs "
                f"block_size + 1 = {config.block_size + 1}; lower block_size, or {more}"
            )
        if is_checked and isinstance(split, Rows):
            split.check = check_for(split, tokenizer, config)
        split.fingerprint, split.holds_eos = part.fingerprint, part.meta.get("holds_eos", False)
        return split

    splits: dict[str, Split] = {}
    for name, own in parts.items():
        if config.checker and name != "train" and all(part.rows is None for part in own):
            raise UserError(f"{own[0].name} is running text, with no answers for --checker to check; drop it")
        needs_check = config.checker or any(part.meta.get("several_answers") for part in own)
        sources = [as_split(name, part, bool(needs_check) and name != "train") for part in own]
        if len(sources) == 1:
            splits[name] = sources[0]
        elif name == WHOLE:
            splits[name] = Chain(sources, np.array([source.size for source in sources]), eos_id)
        else:
            splits[name] = Mixture(sources, [part.weight for part in own], eos_id, name == "train")
    return splits


def _how_read(parts: list[Part]) -> list[str]:
    lines = [line for part in parts for line in (*part.meta.get("read", []), *prepared.omissions(part.meta))]
    return list(dict.fromkeys(lines))


def _description(dataset: Dataset, parts: dict[str, list[Part]], config: Config) -> str:
    notes, sizes = _how_read([part for own in parts.values() for part in own]), []
    for name, count in (+dataset.overlaps).items():
        noun = "documents" if all(part.rows is None for part in parts["train"]) else "rows"
        notes.append(f"{count:,} {noun} leave training, since the {name} split has them too")
    splits = {name: split for name in prepared.SPLITS if (split := getattr(dataset, name))}
    if any(split.holds_eos for split in splits.values()):
        notes.append("an EOS inside a row must not hide what comes before it, so document_mask=False")
    for name, split in splits.items():
        if (config.val_keys or config.test_keys) and (used := dataset_keys.task_keys(config, name)):
            notes.append(f"{name} has {dataset_keys.spelt(used)}")
        noun = "windows" if isinstance(split, Windows) else "rows" if isinstance(split, Rows) else "sequences"
        sizes.append(f"{name} generated without end" if split.endless else f"{name} {split.size:,} {noun}")
    row = _first_row(dataset, dataset.required.get("context_length", config.context_length))
    notes += [", ".join(sizes), f"a training row, scored in [[ ]]: {row}"]
    return "\n".join(f"data: {note}" for note in notes)


def _first_row(dataset: Dataset, context_length: int) -> str:
    """On one line, with [[ ]] around each scored part."""
    tokenizer, batch = dataset.tokenizer, dataset.train.rows(np.array([0]))
    scored = [False] * (context_length + 1) + batch.scored[0, context_length:].tolist()
    pairs = list(zip(batch.tokens[0].tolist(), scored, strict=False))
    while len(pairs) > 1 and pairs[-1] == (tokenizer.eos_id, False):  # padding
        pairs.pop()
    spans = []
    for is_scored, run in itertools.groupby(pairs, lambda pair: pair[1]):
        ids = [token for token, _ in run]
        if tokenizer.spells_text:  # token by token, as decoding a span on its own may lose its leading space
            end = tokenizer.spell([tokenizer.eos_id]).encode()
            pieces = [end if token == tokenizer.eos_id else tokenizer.token_bytes(token) for token in ids]
            text = b"".join(pieces).decode(errors="replace")
        else:
            text = tokenizer.spell(ids) + " " * (tokenizer.kind == "ids")
        text = escaped(f"{text[:SHOWN_CHARS]} ... {text[-SHOWN_CHARS:]}" if text[2 * SHOWN_CHARS :] else text)
        spans.append(f"[[{text}]]" if is_scored else text)
    return "".join(spans[:SHOWN_SPANS]) + (" ..." if spans[SHOWN_SPANS:] else "")
