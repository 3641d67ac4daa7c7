"""Convert a model for use elsewhere.

    python convert.py CHECKPOINT --to=hf|llama2c|single|gpt --out=PATH

CHECKPOINT is a run folder (its best checkpoint), a checkpoint of nanoBST, nanoGPT or microsoft/BST,
gpt2*, or hf:NAME_OR_FOLDER.

    hf        a folder for transformers' AutoModelForCausalLM and AutoTokenizer
    llama2c   model.bin and tokenizer.bin for llama2.c's run.c
    single    one nanoBST checkpoint file, with no optimizer state
    gpt       the same, of the plain GPT that a model holds or merges into

Of a GPT with extra layers, all but single take that plain GPT, if it gives the same logits.
"""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nanobst.keys import key
from nanobst.prelude import before_imports


@dataclass(frozen=True)
class Options:
    to: Literal["hf", "llama2c", "single", "gpt"] = key("single", "the format to write")
    out: str = key("", "hf: a folder; llama2c: a folder or the model's .bin; single, gpt: a file")
    overwrite: bool = key(False, "replace files that are already there, but never the source or a run's")
    n_head: int = key(0, "head count of a microsoft/BST checkpoint that has lost its settings", least=0)
    tokenizer: str = key(
        "", "for a foreign model without one: a tokenizer.json, a tiktoken name or a hub name"
    )
    eos_id: int = key(-1, "for a foreign model without a tokenizer: the id that ends a document", least=-1)
    model: str = key("", "the FILE.py that the checkpoint was trained with, if it is your own")
    arch: str = key("", "likewise, its architecture's FILE.py")


if __name__ == "__main__":
    before_imports(Options, __doc__)

from nanobst import models
from nanobst.checkpoint import run_folder
from nanobst.checkpoint.format import Checkpoint, is_sharded, write_weights
from nanobst.errors import UserError, run_script, say
from nanobst.interop.export_hf import HF_FILES, write_hf
from nanobst.interop.export_llama2c import llama2c_files, write_llama2c
from nanobst.interop.import_checkpoints import MICROSOFT_SETTINGS
from nanobst.interop.opening import hub_name, open_model
from nanobst.interop.plain_gpt import plain_gpt
from nanobst.overrides import read_command
from nanobst.tokenizer.kinds import load_tokenizer
from nanobst.user_files import SAVED

RUN_MARKS = (*run_folder.POINTERS, ".lock", MICROSOFT_SETTINGS)
RUN_FILES = (*RUN_MARKS, run_folder.NANOGPT_CHECKPOINT, run_folder.INFO, "config.json", "metrics.csv")


def files_to_write(to: str, out: Path) -> list[Path]:
    if to in ("single", "gpt"):
        return [out]
    return [out / name for name in HF_FILES] if to == "hf" else llama2c_files(out)


def check_destination(file: Path, inputs: list[str]) -> None:
    """What the model is read from, and a run's own files, are never replaced."""
    read = [Path(name).expanduser() for name in inputs if name]
    for path in Path(os.path.realpath(file.parent), file.name), Path(os.path.realpath(file)):  # of a link
        folder = path.parent
        if run_folder.holds_a_run(folder) or any((folder / mark).exists() for mark in RUN_MARKS):
            pointed = [run_folder.read_pointer(folder, pointer) for pointer in run_folder.POINTERS]
            if path.name.lower() in RUN_FILES or run_folder.step_in_name(path) >= 0 or path in pointed:
                raise UserError(f"{file} belongs to the run in {folder}; choose another --out")
            holders = [path]  # a name of one's own in a run's folder is fine
        else:
            holders = [path, folder]
        is_input = path.exists() and any(one.exists() and one.samefile(p) for one in read for p in holders)
        if is_input or is_sharded(folder):
            raise UserError(f"{file} is the source itself, or part of a checkpoint; choose another --out")
        if path.is_dir():
            raise UserError(f"{file} is a folder, where a file has to go; choose another --out")


def write_single(out: Path, checkpoint: Checkpoint, model: str = "", arch: str = "") -> None:
    """Tensors are copied as they are, so the model's file runs only if it is named, to check them."""
    config = checkpoint.config
    if model or arch:
        config = models.with_model(config, model, arch)
        models.check_tensors(checkpoint.shapes(), models.tensor_shapes(config), "the checkpoint", config)
    else:
        config = replace(config, model=config.model.removeprefix(SAVED), arch=config.arch.removeprefix(SAVED))
    checkpoint.config = config
    out.parent.mkdir(parents=True, exist_ok=True)
    write_weights(out, checkpoint)


def main(argv: list[str]) -> None:
    sources, options = read_command(Options, argv, __doc__)
    if len(sources) != 1 or not options.out:
        raise UserError("give one checkpoint and where to write it, as in: convert.py out --to=hf --out=mine")
    out = Path(options.out).expanduser()
    files = files_to_write(options.to, out)
    for file in files:
        check_destination(file, [hub_name(sources[0]) or sources[0], options.tokenizer])
    if not options.overwrite and (existing := list(filter(os.path.lexists, files))):
        raise UserError(f"{existing[0]} exists; choose another --out, or pass --overwrite")

    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    checkpoint = open_model(sources[0], options.n_head, tokenizer, options.eos_id)
    if options.to == "single":
        write_single(out, checkpoint, options.model, options.arch)
    else:
        write = {"hf": write_hf, "llama2c": write_llama2c}.get(options.to, write_single)
        write(out, plain_gpt(checkpoint, options.model, options.arch))
    say(f"wrote {out if options.to == 'hf' else ' and '.join(map(str, files))}")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
