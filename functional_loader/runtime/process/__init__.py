"""The process executor: forks of one fresh interpreter, which write batches into shared memory."""
