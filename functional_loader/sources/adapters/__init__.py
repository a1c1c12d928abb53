"""Makes sources of the data that users hold in memory, and describes what any source offers."""
