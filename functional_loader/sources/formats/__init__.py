"""How single formats lay out and encode their bytes. The public readers build on these."""
