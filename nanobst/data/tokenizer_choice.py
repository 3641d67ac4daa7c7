"""The one tokenizer that a run's sources of data share."""

from nanobst.config import Config
from nanobst.data.corpus import Corpus
from nanobst.data.failed_downloads import refuse_failed_download
from nanobst.data.token_files import LLAMA3_MAGIC, shard_magic
from nanobst.errors import UserError, say, warn
from nanobst.tokenizer.chat import for_chats
from nanobst.tokenizer.kinds import Tokenizer, ids_tokenizer, load_tokenizer
from nanobst.tokenizer.vocabularies import is_made_from_text

GPT2_SIZES = range(50257, 50305)  # nanoGPT pads the vocabulary


def choose_tokenizer(corpora: list[Corpus], config: Config, given: Tokenizer | None) -> Tokenizer:
    """The checkpoint's, else the data's own, else the one that the config names. All data must fit it."""
    tokenizer = given or _new_tokenizer(corpora, config)
    for corpus in corpora:
        if corpus.tokenizer and not _fits(corpus.tokenizer, tokenizer):
            owner = "the model" if given else "this run"
            raise UserError(
                f"{corpus.name} was prepared with another tokenizer ({_described(corpus.tokenizer)}) than "
                f"{owner} has ({_described(tokenizer)}); point --dataset at its raw text instead"
            )
        corpus.check_tokenizer(tokenizer)
        if corpus.has_chats:
            tokenizer = for_chats(tokenizer)
            template = tokenizer.conventions.chat_template
            if corpus.tokenizer and corpus.tokenizer.conventions.chat_template != template:
                raise UserError(
                    f"{corpus.name} was prepared with another chat template than the model has; "
                    "point --dataset at its raw chats instead"
                )
    return tokenizer


def _new_tokenizer(corpora: list[Corpus], config: Config) -> Tokenizer:
    name = config.tokenizer
    from_text = is_made_from_text(name)
    if stored := next((corpus for corpus in corpora if corpus.tokenizer), None):
        assert stored.tokenizer
        if name in ("auto", stored.tokenizer.name):
            return stored.tokenizer
        if from_text:
            raise UserError(
                f"{stored.name} was prepared with tokenizer {stored.tokenizer.name}, not {name}; "
                "drop --tokenizer, or prepare it again"
            )
    if lines := corpora[0].line_format:
        return lines.tokenizer(config)
    if not from_text:
        return load_tokenizer(name)
    if bare := next((corpus for corpus in corpora if corpus.tokens), None):
        if name != "auto":
            raise UserError(
                f"{bare.name} holds tokens, and tokenizer={name} is made from text; drop --tokenizer"
            )
        return _presumed_tokenizer(bare, config)
    from nanobst.ingest.corpora import tokenizer_from_text

    return tokenizer_from_text("char" if name == "auto" else name, corpora)


def _presumed_tokenizer(corpus: Corpus, config: Config) -> Tokenizer:
    """Token files that name no tokenizer are GPT-2's, as in nanoGPT, unless a size or a header says no."""
    refuse_failed_download(corpus.tokens["train"][0])  # before a download of our own
    stated = corpus.meta.get("vocab_size")
    size, eos_id = stated if isinstance(stated, int) else config.vocab_size, config.eos_id
    if shard_magic(corpus.tokens["train"][0]) == LLAMA3_MAGIC:
        return ids_tokenizer(size or 128256, eos_id if eos_id >= 0 else 128000)
    if size and size not in GPT2_SIZES:
        if eos_id >= size:
            raise UserError(f"eos_id={eos_id} is outside the vocabulary of {size}; lower it")
        return ids_tokenizer(size, eos_id)
    try:
        tokenizer = load_tokenizer("gpt2")
    except UserError as error:
        warn(f"samples will be ids, not text: {error}")
        return ids_tokenizer(50257, 50256)
    say(f"{corpus.name} names no tokenizer, so its ids are taken to be GPT-2's")
    return tokenizer


def _fits(data: Tokenizer, model: Tokenizer) -> bool:
    """Whether the data's ids mean the same to the model. A model from nanoGPT has no id for our EOS."""
    if data.identity() == model.identity():
        return True
    size = data.plain_size - (model.eos_id < 0 and data.eos_id == model.plain_size)
    if size > model.plain_size or "ids" in (data.kind, model.kind):
        return size <= model.plain_size
    return all(data.token_bytes(token) == model.token_bytes(token) for token in range(size))


def _described(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.name}, {tokenizer.plain_size} ids"
