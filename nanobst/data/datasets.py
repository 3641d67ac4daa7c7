"""Turn the dataset keys of a config into splits that give batches."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nanobst.config import Config
from nanobst.data import describing, split_keys
from nanobst.data.apart import Without
from nanobst.data.assembling import WHOLE, Assembler, Sources, eos_of, rows_that_fit
from nanobst.data.corpus import Corpus, find_corpora
from nanobst.data.fim import Fim
from nanobst.data.prepared import SPLITS
from nanobst.data.row_ids import document_opening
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
    sources = _open(corpora, tokenizer, config, given=list(values))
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
    for split, own in sources.items():
        if not (owner and own[0][0].line_format):  # a task fits block_size to its own files
            sources[split] = rows_that_fit(split, own, config.block_size)
    grade_eos = bool(owner) or not _declares_answer_length(sources["train"], config)
    splits = Assembler(config, tokenizer, fim, grade_eos).splits(sources)
    splits |= {split: own.split(split, tokenizer) for split, own in tasks.items()}

    required, defaults = owner.settings(splits) if owner else ({}, _defaults(sources["train"]))
    if any(split.holds_eos for split in splits.values()):
        required = required | {"document_mask": False}
    dataset = Dataset(tokenizer, splits["train"], splits["val"], splits.get("test"), required, defaults)
    dataset.description = _description(dataset, sources, config)
    strangers = [own for split, own in splits.items() if tasks.get(split) is not tasks.get("train")]
    # No common hash keeps a task's prompts apart from those of other data.
    if strangers and dataset.train.has_answers:
        dataset.train = Without(dataset.train, strangers, eos_of(config, tokenizer))
    return dataset


def load_whole(config: Config, tokenizer: Tokenizer) -> Split:
    """All of `config.dataset` in its own order, whatever its files are named. Of a task: its val split."""
    if is_task(config.dataset):
        generator = _open_task(config.dataset, config)
        return generator.split("val", generator.tokenizer(tokenizer))
    corpora = find_corpora(config.dataset, config, WHOLE)
    tokenizer = choose_tokenizer(corpora, config, tokenizer)
    sources = [(corpus, part) for corpus in corpora for part in corpus.open(tokenizer, (0.0, 0.0)).values()]
    for corpus in corpora:
        for line in corpus.readings():
            say(f"data: {line}")
    for line in dict.fromkeys(line for _, part in sources for line in describing.omissions(part.meta)):
        say(f"data: {line}")
    assembler = Assembler(config, tokenizer, grade_eos=not config.answer_length)
    return assembler.splits({WHOLE: rows_that_fit(WHOLE, sources, config.block_size)})[WHOLE]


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


def _open(
    corpora: dict[str, list[Corpus]], tokenizer: Tokenizer, config: Config, given: list[str]
) -> dict[str, Sources]:
    shares = 0.0 if "val" in given else config.val_fraction, 0.0 if "test" in given else config.test_fraction
    sources: dict[str, Sources] = {}
    for corpus in corpora.get("train", []):
        for split, part in corpus.open(tokenizer, shares).items():
            if split == "train" or split not in given:
                sources.setdefault(split, []).append((corpus, part))
    for split in [split for split in corpora if split != "train"]:
        opened = [(corpus, corpus.open(tokenizer, (0.0, 0.0))) for corpus in corpora[split]]
        sources[split] = [
            (corpus, parts.get(split, parts.get("val", parts["train"]))) for corpus, parts in opened
        ]
    return sources


def _as_trained(
    tokenizer: Tokenizer, train: Sources, config: Config, continues: bool
) -> tuple[Tokenizer, Fim | None]:
    """The tokenizer with what the sampler must know in order to begin a text as training does."""
    eos_id, (corpus, part) = eos_of(config, tokenizer), train[0]
    has_documents = any((part.tokens.sample() == eos_id).any() for _, part in train)
    if "opening" in part.meta:
        tokenizer.prompt_prefix = list(part.meta["opening"])
    elif corpus.tokens and document_opening(tokenizer):
        tokenizer.prompt_prefix = list(tokenizer.bos_ids)
    elif has_documents or not continues:
        tokenizer.prompt_prefix = [eos_id] if has_documents else []
    if any(part.texts and not corpus.has_chats for corpus, part in train):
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
    notes = [note for own in sources.values() for corpus, part in own for note in corpus.notes(part)]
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
    indexes = [part.rows for _, part in train]
    short = all(r is not None and (r["length"] - r["answer"]).max() <= SHORT_ANSWER_TOKENS for r in indexes)
    return {"bst_pairs_per_token": 0} if short else {}


def _declares_answer_length(train: Sources, config: Config) -> bool:
    for corpus, part in train if config.answer_length else ():
        lengths = None if part.rows is None else part.rows["length"] - part.rows["answer"] - 1
        if lengths is None or corpus.has_chats or (lengths != config.answer_length).any():
            found = "none" if lengths is None else f"{lengths.min()} to {lengths.max()} tokens"
            raise UserError(
                f"answer_length={config.answer_length} is not true of {corpus.name}, whose answers are {found}; drop it"
            )
    return config.answer_length > 0
