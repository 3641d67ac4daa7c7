"""Task files to rows."""
