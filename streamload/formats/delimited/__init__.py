"""CSV and TSV files."""

from streamload.formats.delimited.file import CsvReader, TsvReader
from streamload.formats.delimited.options import CsvOptions

__all__ = ["CsvOptions", "CsvReader", "TsvReader"]
