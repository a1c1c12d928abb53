from tests.laws.suite import laws

TestThreads = laws(examples=12, workers=3, executor="thread", prefetch=5)
