"""What the formats of text share: JSON, CSV, TSV and plain text."""
