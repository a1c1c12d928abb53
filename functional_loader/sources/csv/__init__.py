"""CSV and TSV files: `layout` finds the table, `parsing` cuts it into cells, `types` types them."""

from functional_loader.sources.csv.reader import Csv

__all__ = ["Csv"]
