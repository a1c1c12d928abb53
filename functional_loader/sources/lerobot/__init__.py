"""The parts of a LeRobot data set: its folder, its metadata, its tables and its cameras."""
