"""The estimate of what a step holds, and the choice of layout."""
