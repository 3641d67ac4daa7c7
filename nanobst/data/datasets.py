"""Turn the dataset keys of a config into splits that give batches."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nanobst.config import Config
from nanobst.data import apart, describing, split_keys
from nanobst.data.assembling import WHOLE, Assembler, Source, Sources, eos_of, fitted
from nanobst.data.corpus import Corpus, find_corpora
from nanobst.data.fim import Fim
from nanobst.data.prepared import SPLITS
from nanobst.data.row_ids import document_opening
from nanobst.data.sides import Lists, Shares
from nanobst.data.spelling import is_task
from nanobst.data.splits import SHORT_ANSWER_TOKENS, Split
from nanobst.data.tokenizer_choice import choose_tokenizer
from nanobst.disk_cache import digest
from nanobst.errors import UserError, say
from nanobst.tokenizer.kinds import Tokenizer

if TYPE_CHECKING:
    from nanobst.tasks.interface import Task


@dataclass
class Dataset:
    tokenizer: Tokenizer
    train: Split
    val: Split
    test: Split | None = None
    required: dict[str, Any] = field(default_factory=dict)  # config keys that the data decides
    defaults: dict[str, Any] = field(default_factory=dict)  # keys it suggests, unless the user set them
    description: str = ""  # a few lines for the user: what was read, and one training row
    # The documents and rows of each split's files, and how many each held-out split took away from training.
    items: dict[str, np.ndarray] = field(default_factory=dict)
    overlaps: Counter[str] = field(default_factory=Counter)

    @property
    def fingerprint(self) -> str:
        """Tells different data on resume. It does not depend on where the files are."""
        return digest(self.train.fingerprint, self.val.fingerprint)


def load_dataset(config: Config, tokenizer: Tokenizer | None = None) -> Dataset:
    """`tokenizer` is a checkpoint's: raw text is prepared with it, and prepared data must fit it."""
    named = {split: getattr(config, key) for split, key in split_keys.DATA_KEY.items()}
    values = {split: value for split, value in named.items() if value or split == "train"}
    tasks = _tasks(values, config)
    corpora = {s: find_corpora(value, config, s) for s, value in values.items() if s not in tasks}
    everything = [corpus for own in corpora.values() for corpus in own]
    continues = tokenizer is not None
    if "train" in tasks:
        tokenizer = tasks["train"].tokenizer(tokenizer)
    tokenizer = copy.copy(choose_tokenizer(everything, config, tokenizer))
    shares = Shares(
        config.val_fraction, config.test_fraction, _lists(corpora.get("train", []), config, tokenizer)
    )
    sources = _open(corpora, tokenizer, config, shares.unless_in(values), given=list(values))
    if "val" not in sources and "val" not in tasks:
        raise UserError("val_fraction=0 leaves nothing to validate on; raise it, or give a val_dataset")
    is_text = [task.has_documents for task in tasks.values()] + [own.layout == "text" for own in everything]
    if config.gpt_mode == "fim" and not all(is_text):
        raise UserError("gpt_mode='fim' rearranges running text, and this data has prompts; drop it")

    # The task behind the training rows, be they generated or in its own files, settles the config.
    owner, fim = tasks.get("train"), None
    if not owner and (lines := everything[0].line_format):
        owner = _open_task(lines.task, config)
    if not owner:
        tokenizer, fim = _as_trained(tokenizer, sources["train"], config, continues)
    elif config.gpt_mode == "fim":
        tokenizer, fim = _with_fim(tokenizer, config, has_documents=True)
    generated = {split: own.split(split, tokenizer) for split, own in tasks.items()}

    # Whatever is held out leaves training. A task's own splits are apart already, by its hash.
    others = [split for split in tasks if tasks[split] is not tasks.get("train")]
    keys = {split: tasks[split].keys(generated[split], tokenizer) for split in others}
    held = apart.held_out_items(sources, {split: own or [] for split, own in keys.items()})
    overlaps = apart.overlaps(sources.get("train", []), held)
    compares_ids = None in keys.values()
    if "train" in tasks and held:
        held_keys = {key for items in held.values() for key in items["key"].tolist()}
        compares_ids |= not tasks["train"].leave_out(held_keys, tokenizer)
    elif "train" in sources and not config.eval_only:
        sources["train"] = [apart.without_held_out(source, held) for source in sources["train"]]

    for split, own in sources.items():
        if not (owner and own[0].corpus.line_format):  # a task fits block_size to its own files
            sources[split] = [fitted(split, source, config.block_size) for source in own]
    grade_eos = bool(owner) or not _declares_answer_length(sources["train"], config)
    splits = Assembler(config, tokenizer, fim, grade_eos).splits(sources) | generated

    required, defaults = owner.settings(splits) if owner else ({}, _defaults(sources["train"]))
    if any(split.holds_eos for split in splits.values()):
        required = required | {"document_mask": False}
    if shares.lists is not None:
        required = required | {"split_like": shares.lists or None}
    dataset = Dataset(tokenizer, splits["train"], splits["val"], splits.get("test"), required, defaults)
    dataset.items, dataset.overlaps = held | {"train": apart.training_items(sources, held)}, overlaps
    dataset.description = _description(dataset, sources, config)
    if compares_ids and dataset.train.has_answers:
        strangers = [splits[split] for split in held]
        dataset.train = apart.Without(dataset.train, strangers, eos_of(config, tokenizer))
    return dataset


def load_whole(config: Config, tokenizer: Tokenizer) -> Split:
    """All of `config.dataset` in its own order, whatever its files are named. Of a task: its val split."""
    if is_task(config.dataset):
        generator = _open_task(config.dataset, config)
        return generator.split("val", generator.tokenizer(tokenizer))
    corpora = find_corpora(config.dataset, config, WHOLE)
    tokenizer = choose_tokenizer(corpora, config, tokenizer)
    parts = [(corpus, part) for corpus in corpora for part in corpus.open(tokenizer, Shares()).values()]
    for corpus in corpora:
        for line in corpus.readings():
            say(f"data: {line}")
    for line in dict.fromkeys(line for _, part in parts for line in describing.omissions(part.meta)):
        say(f"data: {line}")
    assembler = Assembler(config, tokenizer, grade_eos=not config.answer_length)
    sources = [fitted(WHOLE, Source.of(*pair, config.block_size), config.block_size) for pair in parts]
    return assembler.splits({WHOLE: sources})[WHOLE]


def _open_task(value: str, config: Config, key: str = "dataset") -> "Task":
    from nanobst.tasks.task import open_task  # a run on files never loads this

    return open_task(value, config, key)


def _tasks(values: dict[str, Any], config: Config) -> dict[str, "Task"]:
    """The task of each split that is generated. The training one also gives the splits that have no key."""
    wanted = [
        "train",
        "val",
        *(["test"] if "test" in values or config.test_fraction or config.test_keys else []),
    ]
    tasks: dict[str, Task] = {}
    for split in wanted:
        (value, key), own = split_keys.source_of(config, split), split_keys.for_split(config, split)
        if is_task(value):
            is_known = "train" in tasks and value == config.dataset and own == config
            tasks[split] = tasks["train"] if is_known else _open_task(value, own, key)
    return tasks


def _lists(train: list[Corpus], config: Config, tokenizer: Tokenizer) -> Lists | None:
    """What `split_like` holds out. Only raw files are split by their contents."""
    if not config.split_like or all(corpus.folder or corpus.tokens for corpus in train):
        return None
    from nanobst.upgrade.splits import held_out_lists

    return held_out_lists(config, tokenizer)


def _open(
    corpora: dict[str, list[Corpus]], tokenizer: Tokenizer, config: Config, shares: Shares, given: list[str]
) -> dict[str, Sources]:
    sources: dict[str, Sources] = {}
    for role, own in corpora.items():
        for corpus in own:
            parts = corpus.open(tokenizer, shares if role == "train" else Shares())
            if role != "train":
                parts = {role: parts.get(role, parts.get("val", parts["train"]))}
            for split, part in parts.items():
                if split == role or split not in given:
                    block_size = None if corpus.line_format else config.block_size
                    sources.setdefault(split, []).append(Source.of(corpus, part, block_size))
    return sources


def _as_trained(
    tokenizer: Tokenizer, train: Sources, config: Config, continues: bool
) -> tuple[Tokenizer, Fim | None]:
    """The tokenizer with what the sampler must know in order to begin a text as training does."""
    eos_id, corpus, part = eos_of(config, tokenizer), train[0].corpus, train[0].part
    has_documents = any((source.part.tokens.sample() == eos_id).any() for source in train)
    if "opening" in part.meta:
        tokenizer.prompt_prefix = list(part.meta["opening"])
    elif corpus.tokens and document_opening(tokenizer):
        tokenizer.prompt_prefix = list(tokenizer.bos_ids)
    elif has_documents or not continues:
        tokenizer.prompt_prefix = [eos_id] if has_documents else []
    has_rows = any(source.part.texts and not source.corpus.has_chats for source in train)
    if has_rows and not tokenizer.conventions.answers_apart:
        tokenizer = tokenizer.with_conventions(writes_own_space=True)
    if tokenizer.conventions.pretrained and has_documents:
        tokenizer = tokenizer.with_conventions(has_documents=True)
    return _with_fim(tokenizer, config, has_documents) if config.gpt_mode == "fim" else (tokenizer, None)


def _with_fim(tokenizer: Tokenizer, config: Config, has_documents: bool) -> tuple[Tokenizer, Fim]:
    if config.block_size < 3:
        raise UserError("gpt_mode='fim' adds two tokens to a window; use block_size=3 or more")
    return tokenizer.with_fim(), Fim(
        eos_of(config, tokenizer), tokenizer.plain_size, config.goal_range, has_documents
    )


def _description(dataset: Dataset, sources: dict[str, Sources], config: Config) -> str:
    notes = [note for own in sources.values() for source in own for note in source.corpus.notes(source.part)]
    for name, count in (+dataset.overlaps).items():
        noun = "documents" if all(source.part.rows is None for source in sources["train"]) else "rows"
        notes.append(f"{count:,} {noun} leave training, since the {name} split has them too")
    splits = {name: split for name in SPLITS if (split := getattr(dataset, name))}
    if any(split.holds_eos for split in splits.values()):
        notes.append("an EOS inside a row must not hide what comes before it, so document_mask=False")
    for name in splits if config.val_keys or config.test_keys else ():
        if used := split_keys.task_keys(config, name):
            notes.append(f"{name} has {split_keys.spelt(used)}")
    unscored = dataset.required.get("context_length", config.context_length)
    row = describing.marked_row(dataset.train, dataset.tokenizer, unscored)
    notes += [describing.sizes(splits), f"a training row, scored in [[ ]]: {row}"]
    return "\n".join(f"data: {note}" for note in dict.fromkeys(notes))


def _defaults(train: Sources) -> dict[str, Any]:
    indexes = [source.part.rows for source in train]
    short = all(r is not None and (r["length"] - r["answer"]).max() <= SHORT_ANSWER_TOKENS for r in indexes)
    return {"bst_pairs_per_token": 0} if short else {}


def _declares_answer_length(train: Sources, config: Config) -> bool:
    for source in train if config.answer_length else ():
        corpus, part = source.corpus, source.part
        lengths = None if part.rows is None else part.rows["length"] - part.rows["answer"] - 1
        if lengths is None or corpus.has_chats or (lengths != config.answer_length).any():
            found = "none" if lengths is None else f"{lengths.min()} to {lengths.max()} tokens"
            raise UserError(
                f"answer_length={config.answer_length} is not true of {corpus.name}, whose answers are {found}; drop it"
            )
    return config.answer_length > 0
