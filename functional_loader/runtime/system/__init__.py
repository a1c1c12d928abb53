"""The machine: its cores and memory, shared mappings, and environment variables."""
