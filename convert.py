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

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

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

from nanobst import models, user_files
from nanobst.checkpoint.format import Checkpoint, write_weights
from nanobst.errors import UserError, run_script, say
from nanobst.interop.destinations import check_destinations
from nanobst.interop.export_hf import OUTRANKING_FILES, hf_files, write_hf
from nanobst.interop.export_llama2c import llama2c_files, write_llama2c
from nanobst.interop.opening import open_model
from nanobst.interop.plain_gpt import plain_gpt
from nanobst.overrides import read_command
from nanobst.tokenizer.kinds import load_tokenizer


def files_to_write(to: str, out: Path) -> list[Path]:
    if to in ("single", "gpt"):
        if out.is_dir():
            raise UserError(f"--to={to} writes one file, and {out} is a folder; try --out={out / 'model.pt'}")
        return [out]
    return hf_files(out) if to == "hf" else llama2c_files(out)


def write_single(out: Path, checkpoint: Checkpoint, model: str = "", arch: str = "") -> None:
    """Tensors are copied as they are, so the model's file runs only if it is named, to check them."""
    files: Any = {
        name: getattr(checkpoint.config, name).removeprefix(user_files.SAVED) for name in ("model", "arch")
    }
    config = replace(checkpoint.config, **files)
    if model or arch:
        config = models.with_model(checkpoint.config, model, arch)
        models.check_tensors(
            models.shapes_of(checkpoint.model), models.tensor_shapes(config), "the checkpoint", config
        )
    checkpoint.config = config
    out.parent.mkdir(parents=True, exist_ok=True)
    write_weights(out, checkpoint)


def main(argv: list[str]) -> None:
    sources, options = read_command(Options, argv, __doc__)
    if len(sources) != 1 or not options.out:
        raise UserError(
            "give one checkpoint and where to write it, as in: convert.py out --to=hf --out=my-model"
        )
    out = Path(options.out).expanduser()
    files = files_to_write(options.to, out)
    removed = [out / name for name in OUTRANKING_FILES] if options.to == "hf" else []
    check_destinations(files + removed, sources[0], options.tokenizer, options.overwrite)

    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    checkpoint = open_model(sources[0], options.n_head, tokenizer, options.eos_id)
    if options.to == "hf":
        write_hf(out, plain_gpt(checkpoint, options.model, options.arch))
    elif options.to == "llama2c":
        write_llama2c(out, plain_gpt(checkpoint, options.model, options.arch))
    elif options.to == "gpt":
        if (gpt := plain_gpt(checkpoint, options.model, options.arch)).config.use_bst:
            raise UserError("a BST holds no plain GPT that predicts as it does; use --to=single")
        write_single(out, gpt)
    else:
        write_single(out, checkpoint, options.model, options.arch)
    say(f"wrote {out if options.to == 'hf' else ' and '.join(map(str, files))}")


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]))
