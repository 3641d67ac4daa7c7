"""Train and sample GPTs and Belief State Transformers.

    nanobst train      [config/NAME.py ...] [--key=value ...]
    nanobst sample     [--checkpoint=PATH] [--start=TEXT] [--goal=TEXT]
    nanobst prepare    INPUT... --out=DIR
    nanobst convert    CHECKPOINT --to=hf|llama2c|single --out=PATH
    nanobst score      --checkpoint=RUN [--dataset=D] [--predictions=OUT.jsonl]
    nanobst evaluate   score a model's fill-ins
    nanobst compare    CONFIG --vary model=gpt,bst --seeds=0,1,2 --out_dir=D
    nanobst report     RUN... [--out=FILE.png]
    nanobst leaderboard  write docs/results.md and its pictures from the stored results
    nanobst probe      the true beliefs in a model's states, or how far ahead they see
    nanobst harness    standard benchmarks, through lm-evaluation-harness
    nanobst keys       every key of a training run, as Markdown

Each but the last takes --help. On several devices: torchrun --nproc_per_node=N -m nanobst train ...
"""

import runpy
import sys

from nanobst.paths import checkout_root

SCRIPTS = {
    "train": "train.py",
    "sample": "sample.py",
    "prepare": "data/prepare.py",
    "convert": "convert.py",
    "score": "evaluate.py",
    "evaluate": "evaluate_fill_in.py",
    "compare": "compare.py",
}
MODULES = {
    "keys": "nanobst.key_help",
    "report": "nanobst.experiments.report",
    "leaderboard": "nanobst.experiments.board_page",
    "probe": "nanobst.evaluation.probes",
    "harness": "nanobst.evaluation.harness",
}


def main() -> None:
    """Run a script just as `python train.py ...` would, so the scripts stay the only implementation."""
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(__doc__.strip())
    elif command == "--version":
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(version("nanobst"))
        except PackageNotFoundError:
            print("not installed")
    elif command in MODULES:
        runpy.run_module(MODULES[command], run_name="__main__")
    elif command in SCRIPTS:
        sys.path.insert(0, str(checkout_root()))  # for `import model_gpt`, in this process only
        runpy.run_path(str(checkout_root() / SCRIPTS[command]), run_name="__main__")
    else:
        sys.exit(f"error: unknown command {command!r}; use one of {', '.join([*SCRIPTS, *MODULES])}")


if __name__ == "__main__":
    main()
