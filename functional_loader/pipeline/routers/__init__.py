"""The nodes that take samples from several parts: by weight, in lanes, or one after another."""
