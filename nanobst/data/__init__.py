"""Token rows to batches: prepared folders, splits and the feed."""
