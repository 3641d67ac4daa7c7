"""Plain pieces of models: attention, norms, a BST's pairs, and losses in chunks."""
