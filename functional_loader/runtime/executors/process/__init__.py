"""The process executor: fresh interpreters that write batches into shared memory."""
