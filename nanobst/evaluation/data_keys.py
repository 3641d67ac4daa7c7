"""The keys that say what a trained model is measured on. This file imports no torch, so that --help comes at once."""

from dataclasses import dataclass
from typing import Any, Literal

from nanobst.keys import key
from nanobst.sampling.decoding import ModelKeys


@dataclass(frozen=True)
class DataKeys(ModelKeys):
    """A key that is None keeps the value that the run was trained with."""

    dataset: Any = key(None, "files or a task, as for train.py; left out, the run's own", heading="The data")
    split: Literal["auto", "val", "test", "all"] = key("auto", "auto = all of a dataset named here, else val")
    checker: str | None = key(None, "a .py file with check(prompt, answer); empty for none")
    text_field: str | None = key(
        None, "the field with the text, or PROMPT,ANSWER; None = the run's, as below"
    )
    prompt_template: str | None = key(None, "makes each row's prompt from its fields")
    encoding: str | None = key(None, "encoding of files that are neither UTF-8 nor marked by a BOM")
    stargraph_degree: int | None = key(None, "arms of a star graph", least=1)
    stargraph_path_length: int | None = key(None, "nodes from its centre to a tip", least=2)
    block_size: int | None = key(None, "tokens in a window of text, and the most in a row", least=1)
    batch_size: int | None = key(None, "sequences in one forward pass", least=1)
    file_keys: dict[str, Any] | None = key(None, "holds the keys that a task declares; set each by its name")
    val_dataset: Any = key(None, "other validation data, or the run's own task file named again")
    test_dataset: Any = key(None, "the same for the test")
    val_keys: dict[str, Any] | None = key(
        None, "a task's keys for the val split, as in maze_size=7,maze_walls=0.3"
    )
    test_keys: dict[str, Any] | None = key(None, "the same for the test split")
    stargraph_min_path_length: int | None = key(None, "shortest arm of a star graph; 0 = equal arms", least=0)
