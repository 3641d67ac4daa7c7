"""The keys of a BST and of its pairs. They are part of `Config`, so this file imports no torch."""

from dataclasses import dataclass
from typing import Literal

from nanobst.keys import key


@dataclass(frozen=True, kw_only=True)
class BSTKeys:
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
        "tell the head j - i, up to this, on half of the inner pairs; 0 = never",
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
