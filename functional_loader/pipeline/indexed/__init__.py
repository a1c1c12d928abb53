"""The node for data with an index, where a position alone decides the record."""
