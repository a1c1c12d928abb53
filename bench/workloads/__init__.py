"""One module a workload. A contender imports its own libraries, which count towards its start."""
