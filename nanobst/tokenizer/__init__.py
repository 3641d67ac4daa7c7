"""Text to ids and back, and where vocabularies come from."""
