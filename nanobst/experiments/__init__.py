"""Many runs, and how they compare. A grid is an experiment with no tuning, and the suite has stored rivals.

Training:  experiment (the flags) -> arms -> runner, with tuning -> runs -> launching -> local or slurm -> worker
Judging:   results -> summary, with inference -> tables and pictures, which outputs writes
Commands:  compare.py, suite with its stored board, report and board_page
"""
