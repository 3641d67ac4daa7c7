# Does a BST find shortest paths more often than a GPT, at equal FLOPs and with as much tuning?
#   python compare.py --experiment=experiments/maze.py --out_dir=out-maze
config = "config/maze_cpu.py"
keys = dict(
    test_dataset="tasks/maze.py",  # mazes that neither training nor tuning has seen
    eval_interval=0,  # only the end of a run counts
    save_recovery_checkpoint=100,
    print_samples=False,
)

arms = {
    "GPT": dict(model="gpt"),
    "BST": dict(model="bst", bst_backward_layers=1),  # its backward encoder reads only the path
}
tune = {
    "learning_rate": [2.5e-3, 5e-3, 1e-2, 2e-2],
    "bst_head_width": [64, 128],
}
trials = 8
seeds = range(6)
