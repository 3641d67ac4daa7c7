"""The estimate of what a step holds, the choice of layout, and the dry run."""
