"""Patches of arrays over several axes, in blocks that follow the chunks."""
