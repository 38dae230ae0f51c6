"""CSV and TSV files."""

from streamload.formats.delimited.file import CsvReader, TsvReader

__all__ = ["CsvReader", "TsvReader"]
