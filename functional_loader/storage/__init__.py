"""What the readers share: listings, byte ranges here or in an object store, and caches."""
