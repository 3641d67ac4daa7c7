"""The figures that we hold ourselves to, for bench.py --check."""

import math

from benchmarks.timing import Figure

# The least and the most that each figure may be. The two for a GPU are meant for an H100.
BARS = {
    "bst_all_pairs_speedup_vs_compiled": (1.9, math.inf),
    "lean_bst_step_vs_gpt": (0, 2.0),
    "lean_bst_step_vs_gpt_large_vocab": (0, 2.5),
    "joint_bst_step_vs_gpt": (0, 1.25),
    "gpt_step_vs_transformers": (1.1, math.inf),
    "gpt_step_vs_compiled_transformers": (1.0, math.inf),
    "speedrun_time_vs_text_cpu": (0, 0.65),
    "muon_step_speedup": (1.5, math.inf),
    "shared_cores_slowdown": (0, 2.5),
    "host_time_train_gpt2": (0, 1.3),
    "host_time_tinystories_bst": (0, 1.3),
    "host_time_stargraph": (0, 1.3),
    "speculative_speedup": (1.5, math.inf),
    "rows_share_of_step": (0, 0.1),
    "prepare_vs_tiktoken": (0.8, math.inf),
    "gpt2_mfu": (0.4, math.inf),
    "stargraph_steps_per_sec": (10, math.inf),
}


def misses(figures: dict[str, Figure]) -> list[str]:
    return [
        f"{name} is {value:.3g}, and should be " + (f"at least {least}" if least else f"at most {most}")
        for name, (least, most) in BARS.items()
        if name in figures and not least <= (value := figures[name].value) <= most
    ]
