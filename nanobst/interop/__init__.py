"""Opening a model from any source: importers, exporters and warm starts."""
