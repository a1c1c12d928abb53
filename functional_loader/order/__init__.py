"""Integer arithmetic only: which record stands where. All of it is part of the state's format."""
