"""The node that draws samples from several parts by weight."""
