"""The leaderboard's standard arms, and what each of them tunes. A task's experiment file starts from these."""

from typing import Any

SEEDS = tuple(range(8))
RATES = {"muon_learning_rate": [6e-3, 1.2e-2, 2.4e-2]}  # every arm tunes these, and may go one step beyond


def rivals() -> dict[str, dict[str, Any]]:
    """Tuning starts from the middle of three values, or the lower of two."""
    return {
        "GPT": dict(model="gpt"),
        "BST": dict(model="bst", tune=dict(bst_head_width=[64, 128], bst_backward_layers=[1, 2])),
        "Joint BST": dict(model="joint_bst", tune=dict(joint_weight=[0.1, 0.3, 1.0])),
        "NextLat": dict(model="nextlat", tune=dict(nextlat_horizon=[1, 4], nextlat_state_weight=[0.5, 2.0])),
        "MTP": dict(
            model="mtp",
            mtp_weight=0.3,
            tune=dict(mtp_horizon=[1, 4], mtp_heads=["parallel", "linear", "sequential"]),
        ),
        "Diffusion": dict(model="diffusion", tune=dict(diffusion_order=["margin", "confidence"])),
    }
