"""The details of single formats, each used by one public reader."""
