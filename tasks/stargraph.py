"""Find the path from the centre of a star graph to a tip, as in 3,1|3,2/3,2=3,2. See config/stargraph_cpu.py.

Training takes millions of graphs, so NumPy makes them a batch at a time, in nanobst/tasks/stargraph.py.
"""

from nanobst.config import Config
from nanobst.tasks.stargraph import StarGraphTask
from nanobst.tasks.task import Task


def make_task(config: Config) -> Task:
    return StarGraphTask(config)
