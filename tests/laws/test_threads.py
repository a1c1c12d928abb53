from tests.laws.suite import laws

TestThreads = laws(examples=20, workers=3, executor="thread", prefetch=5)
