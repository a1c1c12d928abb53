"""Data sets in the layouts of the Hugging Face hub."""
