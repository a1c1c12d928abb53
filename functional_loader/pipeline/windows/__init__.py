"""The node behind streams and every stage whose output depends on the data."""
