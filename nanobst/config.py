"""Every key of a training run: its type, default and meaning, and the rules between keys."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from nanobst.errors import UserError
from nanobst.keys import check_fields, checked, key, keys_of, keys_with
from nanobst.user_files import is_arch_file

if TYPE_CHECKING:  # this file imports no torch, so that --help comes at once
    from nanobst.batch import Batch

FileKeys = TypeVar("FileKeys")
BUILT_IN_ARCHS = ("llama", "gpt2")
LONGEST_WARMUP = 2000  # of those that are fitted to a run
OWN_RATES = ("muon_learning_rate", "embedding_learning_rate", "output_learning_rate")
SamplingMode = Literal["AR", "beam", "goal_cond_plan", "reverse_AR", "reverse_beam", "reverse_goal_cond_plan"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

# microsoft/BST's names for our keys.
ALIASES = {
    "train_batches": "max_iters",
    "val_interval": "eval_interval",
    "val_batches": "eval_iters",
    "val_only": "eval_only",
    "log_to_wandb": "wandb_log",
}


@dataclass(frozen=True)
class Config:
    dataset: Any = key(
        "openwebtext",
        "a name under data/, a prepared folder, text, rows or token files, a task's .py, or a list",
        heading="Data",
        traits="common",
    )
    val_dataset: Any = key(
        "", "validation data, in any form of dataset; replaces the automatic split", traits="common"
    )
    test_dataset: Any = key("", "test data, in any form of dataset; scored once at the end")
    val_keys: dict[str, Any] | None = key(
        None, "a task's keys for validation alone, as in maze_size=7,maze_walls=0.3"
    )
    test_keys: dict[str, Any] | None = key(None, "the same for the test, which a task then has")
    tokenizer: str = key(
        "auto", "char, byte, a tiktoken name, bpe:N, a tokenizer.json or a hub name", traits="common fixed"
    )
    text_field: str = key("", "the JSON Lines field that holds the text; found by itself when obvious")
    prompt_template: str = key(
        "", "makes each row's prompt from its fields, as in '{context} Q: {question} A:'"
    )
    checker: str = key("", "a .py file whose check(prompt, answer) decides which generated answers are right")
    answer_length: int = key(0, "tokens in every answer, if the task declares it; 0 = up to an EOS", least=0)
    encoding: str = key("", "encoding of text files that are neither UTF-8 nor marked by a BOM")
    val_fraction: float = key(
        0.1, "share of raw text or of a task's prompts held out for validation", least=0, below=1
    )
    test_fraction: float = key(
        0.0, "the same for the test; left out, 0.1 if a task is tested", least=0, below=1
    )
    split_like: Any = key(
        None,
        "a run that lists its held-out documents, to hold out the same; left out, init_from",
        traits="output",
    )
    shift_windows: bool = key(False, "cut the training windows at a new offset each epoch")
    batch_size: int = key(12, "most sequences in one forward pass", least=1, traits="common")
    gradient_accumulation_steps: int = key(
        40, "a step is this many batches, over all ranks", least=1, traits="common"
    )
    block_size: int = key(1024, "context length in tokens", least=1, traits="common shape")

    model: str = key(
        "",
        "gpt (the default), bst, joint_bst, nextlat, mtp, diffusion, or your own FILE.py",
        heading="Model",
        replaces="use_bst",
        traits="common",
    )
    use_bst: bool = key(False, "another way to say model=bst", replaces="model", traits="shape")
    file_keys: dict[str, Any] | None = key(
        None, "holds the keys that a model or task declares; set each by its name"
    )
    arch: str = key(
        "llama",
        "llama (RMSNorm, RoPE, SwiGLU), gpt2 (LayerNorm, learned positions, GELU), speedrun, or your own FILE.py",
        traits="common shape",
    )
    n_layer: int = key(12, "blocks in an encoder", least=1, below=2049, traits="common shape")
    n_head: int = key(12, "attention heads", least=1, traits="common shape")
    n_kv_head: int = key(
        0, "key/value heads, for grouped-query attention; 0 = n_head", least=0, traits="shape"
    )
    attention_head_size: int = key(
        0, "width of one attention head; 0 = n_embd / n_head", least=0, traits="shape"
    )
    n_embd: int = key(768, "width", least=1, traits="common shape")
    mlp_width: int = key(
        0,
        "hidden width of a block's MLP; 0 = about 8/3 n_embd, or 4 n_embd for gpt2",
        least=0,
        traits="shape",
    )
    vocab_size: int = key(
        0, "embedding rows; 0 = the tokenizer's size, and more pads it", least=0, traits="shape"
    )
    new_token_ids: tuple[int, ...] = key(
        (), "set by the run: the ids that the pretrained model lacked", least=0, traits="shape"
    )
    eos_id: int = key(-1, "id that separates documents; -1 = the tokenizer's", least=-1, traits="shape")
    dropout: float = key(0.0, "dropout rate", least=0, below=1, traits="common")
    bias: bool = key(False, "biases in linear layers and norms; turns RMSNorm into LayerNorm", traits="shape")
    qkv_bias: bool = key(False, "biases on the queries, keys and values alone, as in Qwen2.5", traits="shape")
    qk_norm: bool = key(False, "normalise each head's queries and keys", traits="shape")
    qk_norm_gain: bool = key(False, "give qk_norm learned gains, as in Qwen3", traits="shape")
    token_shift: bool = key(
        False, "half of each position's input channels come from the token before it", traits="shape"
    )
    tie_embeddings: bool | None = key(
        None, "share the embedding with the output layer; None = only for gpt2", traits="shape"
    )
    rope_base: float = key(10000.0, "base of the rotary frequencies", least=1, traits="shape")
    rope_scaling: tuple[float, ...] = key(
        (), "Llama 3's [factor, low_freq_factor, high_freq_factor, original context]", least=0, traits="shape"
    )
    pretrained_block_size: int = key(
        0, "an imported model's own context, which sampling and exports keep", least=0, traits="shape"
    )
    norm_eps: float = key(1e-5, "epsilon of the norms", least=0, traits="shape")
    gelu: Literal["exact", "tanh"] = key(
        "exact", "gpt2's activation: nanoGPT's exact one or OpenAI's tanh", traits="shape"
    )
    document_mask: bool = key(True, "keep attention and positions inside a document", traits="shape")
    init_std: float = key(0.02, "standard deviation of the initial matrices", least=0)
    embedding_init_std: float | None = key(None, "the same for embeddings; None = init_std", least=0)
    residual_init_std: float | None = key(
        None, "the same for layers that add to the residual; None = init_std / sqrt(2 n_layer)", least=0
    )
    gpt_mode: Literal["next_token", "fim"] = key(
        "next_token", "fim trains a GPT to fill in the middle", traits="fixed"
    )
    goal_range: tuple[int, ...] = key((25, 75), "fim: least and most tokens in a goal", least=0)
    context_length: int = key(0, "the loss starts at this position; earlier tokens are only read", least=0)

    optimizer: Literal["adamw", "muon"] = key(
        "adamw",
        "muon takes the hidden matrices and leaves AdamW the rest",
        heading="Optimizer and schedule",
        traits="common fixed",
    )
    learning_rate: float = key(
        6e-4, "peak rate; Muon's update is scaled to AdamW's size", least=0, traits="common"
    )
    muon_learning_rate: float | None = key(None, "Muon's peak rate; None = learning_rate", least=0)
    embedding_learning_rate: float | None = key(None, "the same for all embeddings", least=0)
    output_learning_rate: float | None = key(None, "the same for an output layer that is not tied", least=0)
    freeze: tuple[str, ...] = key(
        (), "weights not to train, by name or pattern, as in 'encoder.blocks.0,*norm*'", traits="fixed"
    )
    weight_decay: float = key(0.1, "decay of matrices and embeddings", least=0)
    beta1: float = key(0.9, "AdamW's first moment", least=0, below=1)
    beta2: float = key(0.95, "AdamW's second moment", least=0, below=1)
    muon_momentum: float = key(0.95, "Muon's momentum", least=0, below=1)
    muon_on_gram: bool = key(False, "in float32, iterate on Gram matrices: the same update, for fewer FLOPs")
    grad_clip: float = key(1.0, "limit of the global gradient norm; 0 = off", least=0)
    decay_lr: bool = key(True, "follow lr_schedule; False leaves the rate alone")
    lr_schedule: Literal["cosine", "linear", "wsd", "function"] | Callable[..., float] = key(
        "cosine", "after the warm-up: cosine, linear, wsd (flat, then linear), or a config file's function"
    )
    warmup_iters: int | None = key(None, "steps of warm-up; None = a tenth of the run, up to 2000", least=0)
    lr_decay_iters: int | None = key(None, "step at which the rate reaches min_lr; None = the last", least=0)
    wsd_decay_fraction: float = key(
        0.2, "wsd: share of lr_decay_iters over which the rate falls", least=0, below=1
    )
    min_lr: float | None = key(None, "floor of the rate; None = learning_rate / 10, up to 6e-5", least=0)

    max_iters: int = key(600000, "optimizer updates in the run", least=0, heading="Stopping", traits="common")
    max_epochs: int = key(0, "stop after this many epochs, and end the schedule there; 0 = off", least=0)
    max_flops: float = key(
        0.0,
        "stop after this many training FLOPs, and end the schedule there; 0 = off",
        least=0,
        traits="common",
    )
    max_tokens: int = key(0, "the same for training tokens", least=0)
    max_seconds: float = key(
        0.0, "the same for seconds of training; the curve then depends on the machine", least=0
    )
    early_stopping_patience: int = key(
        0, "stop after this many validations with no new best; 0 = off", least=0
    )
    early_stopping_accuracy: float = key(0.0, "stop once val_accuracy reaches this; 0 = off", least=0)

    seed: int = key(
        1337,
        "decides weights, data order, pairs and dropout",
        least=0,
        below=2**63,
        heading="Run",
        traits="common",
    )
    device: str = key(
        "auto", "auto (CUDA, else MPS, else CPU), cpu, mps, cuda or cuda:N", traits="common launch"
    )
    dtype: Precision = key("auto", "precision of the matrix products; auto = the fastest safe one")
    backend: Literal["auto", "nccl", "gloo"] = key("auto", "auto = NCCL on CUDA, else gloo", traits="launch")
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = key(
        "auto", "auto = the fastest that fits in memory", traits="launch"
    )
    shard_size: int = key(
        0, "hsdp: ranks that share one copy of the model; 0 = those of a node", least=0, traits="launch"
    )
    reshard: bool | None = key(
        None,
        "fsdp, hsdp: keep only this rank's shards between uses, which is slower; None = if memory needs it",
        traits="launch",
    )
    memory_limit: float = key(
        0.0, "GB that a rank may plan to use; 0 = its device's", least=0, traits="launch output"
    )
    rank_timeout: float = key(
        3600.0,
        "seconds to wait for another rank before giving up",
        least=1,
        below=1e8,
        traits="launch output",
    )
    compile: bool = key(True, "torch.compile each block and the fused loss", traits="common")
    cuda_graphs: bool = key(
        False, "compile each encoder whole and replay it as a CUDA graph; never run on a GPU"
    )
    activation_checkpointing: bool = key(False, "recompute each block in the backward pass to save memory")
    use_fused_kernels: bool = key(True, "never hold all logits at once; False = plain autograd")
    data_workers: int | None = key(
        None,
        "on Linux, processes that make a rank's rows; None = some for a task that is slow",
        least=0,
        most=64,
        traits="launch output",
    )
    garbage_collect: int = key(
        -1, "collect garbage every N steps and never between; <= 0 leaves it to Python"
    )
    callbacks: tuple[Any, ...] = key(
        (), "objects with on_train_batch_end, on_validation_end or on_train_end (config file)", traits="code"
    )
    prepare_batch: Callable[["Batch"], "Batch | None"] | None = key(
        None, "function run on each batch before its forward pass (config file)", traits="code"
    )

    out_dir: str = key(
        "out", "where the run folder goes", heading="Validation and saving", traits="common launch output"
    )
    experiment_name: str = key("", "the run folder is out_dir/experiment_name", traits="launch output")
    init_from: str = key(
        "scratch", "scratch, resume, a checkpoint's path, gpt2*, or hf:NAME_OR_FOLDER", traits="common launch"
    )
    overwrite: bool = key(
        False, "start afresh in a folder that holds a run, deleting its checkpoints", traits="launch output"
    )
    eval_interval: int = key(
        2000, "steps between validations; 0 = only the first and the last", least=0, traits="common"
    )
    eval_iters: int = key(200, "validation batches over all ranks; <= 0 = the whole split")
    eval_each_epoch: bool = key(False, "also validate and save when an epoch ends")
    eval_only: bool = key(False, "validate, print the metrics as JSON and write nothing", traits="launch")
    skip_test: bool = key(False, "hold the test split out, but do not score it", traits="launch output")
    best_metric: str = key(
        "val_loss",
        "the column that picks the best checkpoint; an accuracy or reward must be high",
        traits="fixed",
    )
    save_last_checkpoint: bool = key(True, "keep the checkpoint of the latest validation")
    save_best_checkpoint: bool = key(True, "keep the checkpoint with the best value of best_metric")
    always_save_checkpoint: bool = key(False, "keep the checkpoint of every validation")
    keep_checkpoint_steps: tuple[int, ...] = key((), "steps whose checkpoints are kept for good", least=0)
    save_recovery_checkpoint: int = key(
        -1, "write a recovery checkpoint every N steps; <= 0 = off", traits="output"
    )
    save_recovery_minutes: float = key(
        5.0, "write one too once nothing has been saved for this long; 0 = off", least=0, traits="output"
    )
    checkpoint_format: Literal["single", "sharded"] = key(
        "single", "one file, or a folder written by all ranks"
    )

    log_interval: int = key(1, "steps between logged rows", least=1, heading="Output", traits="output")
    log_to_file: bool = key(True, "write metrics.csv")
    print_samples: bool = key(False, "print generated text at each validation", traits="common output")
    sampling_mode: SamplingMode = key("AR", "how print_samples generates", traits="output")
    tensorboard_log: bool = key(False, "write TensorBoard events in the run folder", traits="output")
    wandb_log: bool = key(False, "log to Weights & Biases", traits="common output")
    wandb_project: str = key("owt", "wandb project", traits="output")
    wandb_run_name: str = key("gpt2", "wandb run name", traits="output")
    profile_steps: int = key(
        0,
        "write a torch.profiler trace of this many steps, after three to warm up",
        least=0,
        traits="launch output",
    )

    dry_run: bool = key(
        False,
        "say what the run would cost, without data, a GPU or any writes",
        heading="Dry run",
        traits="common",
    )
    dry_run_ranks: int = key(0, "ranks to plan for; 0 = those of this launch", least=0, below=2**20)
    dry_run_gpu: str = key(
        "", "A100, H100, H200 or a variant such as 'H100 PCIe'; left out, this machine's device"
    )
    dry_run_mfu: float = key(
        0.4, "the share of the device's peak that the hours assume", least=0.0001, below=1
    )

    bst_pair_minimum_gap: int = key(1, "least j - i of a pair", least=1, heading="BST")
    bst_pair_maximum_gap: int = key(-1, "j - i stays below this; <= 0 = no limit")
    bst_pairs_per_token: int = key(1, "pairs drawn per token besides the edge pairs; 0 = all pairs", least=0)
    bst_pair_subsample_rate: float = key(
        1.0, "below 1: draw this share of all pairs uniformly instead", least=0, most=1
    )
    bst_inner_pair_share: float = key(
        1.0, "keep this share of the pairs that have no empty side", least=0, most=1
    )
    bst_inner_previous_share: float = key(
        1.0, "this share of those also train the previous token", least=0, most=1
    )
    bst_backward_pair_share: float = key(
        1.0, "keep this share of the pairs with an empty prefix", least=0, most=1
    )
    bst_whole_edge_pairs: bool = key(True, "False trains only the half of an edge pair that generation reads")
    bst_told_gaps: int = key(
        0,
        "tell the head j - i, up to this, on some of the inner pairs; 0 = never",
        least=0,
        below=2**16,
        traits="shape new_part",
    )
    bst_near_pair_share: float = key(
        0.0,
        "share of prefixes with one more pair, told its gap of 2 to 12, to learn how to join a goal",
        least=0,
        most=1,
    )
    bst_open_goal_share: float = key(
        0.0, "share of rows whose suffixes end after a few words", least=0, most=1
    )
    bst_single_gap_prediction_mode: Literal["eos", "next_token"] = key("eos", "targets when j - i = 1")
    bst_backward_layers: int = key(
        0, "blocks in the backward encoder; 0 = n_layer", least=0, below=2049, traits="shape new_part"
    )
    bst_head_width: int = key(
        0, "hidden width of the head's MLP; 0 = about 16/3 n_embd", least=0, traits="shape new_part"
    )
    bst_head_only_with_goal: bool = key(
        False,
        "with no goal, skip the head: a frozen GPT then writes exactly as it did",
        traits="shape new_part",
    )
    bst_head_norm: bool = key(
        True, "normalise the head's output; off when warm-started from a GPT", traits="shape"
    )
    bst_previous_token_loss: bool = key(
        True, "False is the paper's ablation that predicts only the next token"
    )
    bst_backward_encoder: bool = key(
        True, "False is the paper's ablation in which the head sees no suffix", traits="shape"
    )
    pair_batch_size: int = key(
        0,
        "pairs in one chunk of the head; 0 = 32768 on a GPU; on a CPU 1024, or up to 8192 if compiled",
        least=0,
    )

    stargraph_degree: int = key(2, "arms of a star graph", least=1, heading="Stargraph")
    stargraph_path_length: int = key(5, "nodes from the centre to a tip, both included", least=2)
    stargraph_min_path_length: int = key(
        0, "each arm draws its length from this to stargraph_path_length; 0 = equal arms", least=0
    )
    stargraph_max_nodes: int = key(50, "node labels to draw from", least=2)
    stargraph_curriculum: int = key(
        0, "training graphs over which arms and labels grow to full size", least=0
    )
    stargraph_path_curriculum: int = key(
        0, "training graphs over which the goal moves out from two edges to the tip", least=0
    )
    stargraph_fixed_graphs: int = key(
        0, "train on this many graphs, over and over; 0 = always new ones", least=0
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.model in ("gpt", "bst"):  # kept in use_bst alone, so that replace() can change either key
            object.__setattr__(self, "use_bst", self.model == "bst")
            object.__setattr__(self, "model", "")
        if conflict := next(self._conflicts(), ""):
            raise UserError(conflict)

    def _conflicts(self) -> Iterator[str]:
        if self.arch not in BUILT_IN_ARCHS and not is_arch_file(self.arch):
            yield f"arch={self.arch!r} is not valid; it takes one of {', '.join(BUILT_IN_ARCHS)}, or a .py file"
        if self.n_embd % self.n_head and not self.attention_head_size:
            yield f"n_embd={self.n_embd} is not divisible by n_head={self.n_head}; change one of them"
        if self.n_head % self.kv_heads:
            yield f"n_head={self.n_head} is not divisible by n_kv_head={self.n_kv_head}; change one of them"
        if self.arch != "gpt2" and self.head_size % 2:
            yield f"RoPE needs an even n_embd / n_head, not {self.head_size}; change one of them"
        if self.qk_norm_gain and not self.qk_norm:
            yield "qk_norm_gain needs qk_norm=True; set it"
        if len(self.rope_scaling) not in (0, 4) or 0 in self.rope_scaling:
            yield "rope_scaling takes four positive numbers, such as [32,1,4,8192]"

        if self.context_length >= self.block_size:
            yield f"context_length={self.context_length} leaves nothing to learn in this block_size; lower it"
        if self.val_fraction + self.test_fraction >= 1:
            yield "val_fraction + test_fraction leaves nothing to train on; lower them"
        if len(self.goal_range) != 2 or self.goal_range[0] > self.goal_range[1]:
            yield f"goal_range={list(self.goal_range)} must be [least, most], such as [25, 75]"

        if 0 < self.bst_pair_maximum_gap <= self.bst_pair_minimum_gap:
            yield "bst_pair_maximum_gap is exclusive, so it must exceed bst_pair_minimum_gap (or be -1)"
        if self.use_bst and self.bst_near_pair_share > 0 and not self.bst_told_gaps:
            yield "near pairs are told their gap; set bst_told_gaps, or bst_near_pair_share=0"
        if self.bst_head_only_with_goal and not self.bst_backward_encoder:
            yield "bst_head_only_with_goal needs a backward encoder to read the goal; drop one of the two keys"
        if self.use_bst and self.gpt_mode == "fim":
            yield "gpt_mode='fim' is for GPTs, and a BST fills in without it; drop it or use_bst"
        if self.print_samples and self.model_name == "gpt" and self.sampling_mode not in ("AR", "beam"):
            yield f"sampling_mode={self.sampling_mode} needs a BST; a GPT can use AR or beam"

        if self.learning_rate == 0 and any(getattr(self, name) is not None for name in OWN_RATES):
            yield "the other rates follow the schedule of learning_rate, so that cannot be 0; use freeze instead"
        if (self.dry_run_ranks or self.dry_run_gpu) and not self.dry_run:
            yield "dry_run_ranks and dry_run_gpu describe a dry run; add --dry_run, or drop them to train"

    @property
    def head_size(self) -> int:
        return self.attention_head_size or self.n_embd // self.n_head

    @property
    def model_name(self) -> str:
        """gpt, bst, another shipped model's name, or the path of the user's file."""
        return self.model or ("bst" if self.use_bst else "gpt")

    @property
    def needs_eos(self) -> bool:
        """A second encoder stands for an empty side by a lone EOS, and fim ends a middle with one."""
        return self.use_bst or self.gpt_mode == "fim"

    @property
    def context_size(self) -> int:
        """The longest text that the weights were ever trained on."""
        return max(self.block_size, self.pretrained_block_size)

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def tied(self) -> bool:
        return self.arch == "gpt2" if self.tie_embeddings is None else self.tie_embeddings

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def has_budget(self) -> bool:
        return bool(self.max_flops or self.max_tokens or self.max_seconds)

    @property
    def fitted_keys(self) -> list[str]:
        """Those of the schedule that the user left to be fitted to the run."""
        return [name for name in ("warmup_iters", "lr_decay_iters", "min_lr") if getattr(self, name) is None]

    @property
    def run_dir(self) -> Path:
        return Path(os.path.expanduser(self.out_dir)) / self.experiment_name

    def own(self, schema: type[FileKeys]) -> FileKeys:
        """A model's or task's `Keys`, with this run's values."""
        values = self.file_keys or {}
        return schema(**{n: checked(spec, values[n]) for n, spec in keys_of(schema).items() if n in values})

    if not TYPE_CHECKING:  # hidden from mypy, which would stop noticing misspelt keys

        def __getattr__(self, name: str) -> Any:
            """A file's own key reads like any other."""
            if name in (vars(self).get("file_keys") or {}):
                return self.file_keys[name]
            raise AttributeError(f"the config has no key {name!r}; declare it in your file's Keys")

    def to_dict(self) -> dict[str, Any]:
        """The keys as plain data, for config.json and checkpoints. `Config(**d)` reads it back."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in CODE_KEYS}
        return plain | ({"lr_schedule": "function"} if callable(self.lr_schedule) else {})


SHAPE_KEYS, CODE_KEYS = keys_with(Config, "shape"), keys_with(Config, "code")
FIXED_KEYS, LAUNCH_KEYS = (*SHAPE_KEYS, *keys_with(Config, "fixed")), keys_with(Config, "launch")
