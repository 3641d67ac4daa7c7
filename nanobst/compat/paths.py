"""Module paths and names of earlier releases, served lazily from where they live now."""

import importlib
import importlib.util
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

# A released module -> the modules that hold its names now. If it still exists, those that it has given up.
MOVED = {
    # The first release
    "attention": "nn.attention",
    "cache": "disk_cache",
    "checkpoint": "checkpoint.format",
    "corpus": "data.corpus data.tokenizer_choice tasks.stargraph",
    "datasets": "data.datasets data.spelling tasks.stargraph",
    "decoding": "sampling.drafts sampling.likelihood",
    "downloads": "ingest.downloads",
    "export_hf": "interop.export_hf",
    "export_llama2c": "interop.export_llama2c",
    "export_tokenizer": "interop.export_tokenizer",
    "feed": "data.feed",
    "fill_in": "evaluation.fill_in",
    "fim": "data.fim",
    "fused": "fast.pair_loss fast.token_loss nn.chunked hardware compat.first_release",
    "generation": "sampling.generation",
    "holdout": "ingest.holdout",
    "hooks": "training.hooks training.signals",
    "import_hf": "interop.import_hf interop.hf_config tokenizer.model_files",
    "import_microsoft": "interop.import_microsoft",
    "import_nanogpt": "interop.import_nanogpt",
    "inputs": "ingest.finding data.spelling ingest.split_names",
    "kv_cache": "sampling.kv_cache sampling.windows",
    "log": "training.log",
    "meta_pkl": "tokenizer.meta_pkl",
    "metrics_file": "checkpoint.metrics_file",
    "operands": "overrides",
    "optimizers": "training.optimizers",
    "pairs": "nn.pairs fast.tiles",
    "prepared": "data.prepared",
    "preparing": "ingest.tokenizing ingest.writing",
    "previews": "training.previews",
    "printing": "sampling.printing",
    "progress": "training.progress randomness",
    "prompts": "sampling.prompts",
    "readers": "ingest.records ingest.raw_file ingest.fields tasks.stargraph compat.first_rules",
    "recipes": "ingest.recipes",
    "report": "experiments.report",
    "run_folder": "checkpoint.run_folder",
    "sampling_task": "sampling.writing_task sampling.decoding",
    "saving": "checkpoint.saving",
    "search": "sampling.search",
    "sharded": "checkpoint.sharded",
    "sources": "interop.opening",
    "splits": "data.splits",
    "stargraph": "tasks.stargraph",
    "startup": "training.startup training.schedule training.resuming file_keys compat.first_release",
    "text_files": "ingest.text_files",
    "token_files": "data.token_files",
    "tokenizer": "tokenizer.kinds tokenizer.base",
    "validation": "evaluation.scoring",
    "vocabularies": "tokenizer.vocabularies",
    "weight_names": "interop.weight_names",
    # The second
    "data.archives": "ingest.archives",
    "data.chats": "ingest.chats",
    "data.corpus": "data.tokenizer_choice",
    "data.datasets": "data.spelling",
    "data.downloads": "ingest.downloads",
    "data.examples": "ingest.examples",
    "data.feed": "",
    "data.fields": "ingest.fields",
    "data.finding": "ingest.finding data.spelling",
    "data.holdout": "ingest.holdout",
    "data.line_format": "tasks.line_format",
    "data.prompt_template": "ingest.prompt_template",
    "data.raw_file": "ingest.raw_file",
    "data.recipes": "ingest.recipes",
    "data.records": "ingest.records",
    "data.split_names": "ingest.split_names",
    "data.stargraph": "tasks.stargraph",
    "data.tables": "ingest.tables",
    "data.task": "tasks.task",
    "data.task_file": "tasks.task_file",
    "data.task_interface": "tasks.interface",
    "data.task_rows": "tasks.task_rows",
    "data.text_files": "ingest.text_files",
    "data.tokenizing": "ingest.tokenizing",
    "data.writing": "ingest.writing",
    "evaluation._pictures": "experiments.pictures",
    "evaluation.curves": "experiments.curves",
    "evaluation.grid": "experiments.grid",
    "evaluation.launching": "experiments.launching",
    "evaluation.lifeline": "experiments.lifeline",
    "evaluation.report": "experiments.report",
    "evaluation.results": "experiments.results",
    "nn.activations": "fast.activations",
    "nn.agreement": "compat.agreement",
    "nn.fused": "fast.pair_loss fast.token_loss nn.chunked compat.first_release",
    "nn.pairs": "fast.tiles",
    "training.counting": "compat.counting",
    "training.costs": "memory.costs",
    "training.cuda_graphs": "fast.cuda_graphs",
    "training.layouts": "memory.layouts",
    "training.tracing": "memory.tracing",
}
# A released name -> its new one, where that differs.
RENAMED = {
    "feed.deal": "data.feed.batches",
    "data.feed.deal": "data.feed.batches",
    "corpus.Corpus": "ingest.corpora.RawCorpus",
    "fill_in.evaluate": "evaluation.fill_in.score_fill_ins",
    "kv_cache.Reader": "sampling.kv_cache.CachedReader",
    "preparing.RULES_VERSION": "ingest.tokenizing.CACHE_VERSION",
    "printing.print_samples": "sampling.printing.print_stream",
    "readers.Layout": "ingest.raw_file.DataLayout",
    "recipes.Parser": "ingest.recipes.PrepareParser",
    "run_folder.locked": "checkpoint.run_folder.claimed",
    "sampling_task.Task": "sampling.writing_task.WritingTask",
    "sampling_task.is_stargraph": "compat.first_release.is_stargraph",
    "text_files.Progress": "ingest.text_files.OnRead",
}
_WERE_FILES = ("checkpoint", "tokenizer")  # and are folders now
_HOMES = " ".join(MOVED.values()).split()
_OVERRIDDEN: dict[Any, Any] = {}  # values from before a program set them through an old path


def _find(module: str, name: str) -> tuple[ModuleType, str] | None:
    """The module that holds a released name now, and what it is called there."""
    old = module.removeprefix("nanobst.")
    # `from package import submodule` asks here first, and must not import the submodule's siblings.
    if name.startswith("__") or f"{old}.{name}" in _HOMES or f"{old}.{name}" in MOVED:
        return None
    if new := RENAMED.get(f"{old}.{name}"):
        home, _, name = new.rpartition(".")
        return importlib.import_module(f"nanobst.{home}"), name
    homes = (importlib.import_module(f"nanobst.{new}") for new in MOVED[old].split())
    return next(((home, name) for home in homes if name in vars(home)), None)


def _old_name(module: str, name: str) -> Any:
    if not (found := _find(module, name)):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(*found)


def _all_names(module: str) -> list[str]:
    old = module.removeprefix("nanobst.")
    renamed = [key.rpartition(".")[2] for key in RENAMED if key.rpartition(".")[0] == old]
    homes = [importlib.import_module(f"nanobst.{new}") for new in MOVED[old].split()]
    return renamed + [name for home in homes for name in vars(home) if not name.startswith("_")]


class _OldModule(ModuleType):
    """Reads and writes go to the new module, so a program that sets a constant still changes behaviour."""

    def __getattr__(self, name: str) -> Any:
        return _all_names(self.__name__) if name == "__all__" else _old_name(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if found := _find(self.__name__, name):
            _OVERRIDDEN.setdefault(found, getattr(*found))
            setattr(*found, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """mock.patch undoes itself this way, since it did not find the name in our `__dict__`."""
        if not (found := _find(self.__name__, name)):
            super().__delattr__(name)
        elif found in _OVERRIDDEN:
            setattr(*found, _OVERRIDDEN.pop(found))

    def __dir__(self) -> list[str]:
        return self.__all__


class _KeepsOldNames(SourceFileLoader):
    """Loads a module that still exists, and lets it answer for the names that have left it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)

        def get(name: str) -> Any:
            is_former_file = name == "__all__" and self.name.removeprefix("nanobst.") in _WERE_FILES
            return _all_names(self.name) if is_former_file else _old_name(self.name, name)

        vars(module)["__getattr__"] = get


class OldPaths:
    """An import finder, and the loader of the modules that have no file any more."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "nanobst" or old not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.loader = _KeepsOldNames(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Nothing runs until a name is asked for."""

    def get_code(self, name: str) -> CodeType:
        """For `python -m nanobst.report`."""
        new = "nanobst." + MOVED[name.removeprefix("nanobst.")].split()[0]
        spec: Any = importlib.util.find_spec(new)
        return spec.loader.get_code(new)
