"""Benchmarks, as ratios to peers and limits measured in the same run. See docs/performance.md."""
