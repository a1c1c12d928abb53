"""The packing workload with rows of 2,048 in place of 512."""

from bench.workloads import packing

UNIT, consume, CONTENDERS = packing.UNIT, packing.consume, packing.contenders(2048)
