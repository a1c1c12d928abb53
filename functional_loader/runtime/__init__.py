"""Computes a pipeline's steps ahead of time, on workers.

`loader` is the public face. `scheduler` plans steps ahead and turns them into `jobs`, and an
`executor` (`threads`, `process/` or `ray/`) has workers perform them. The runtime sees only opaque
work and opaque results, so nothing here can change a batch.
"""
