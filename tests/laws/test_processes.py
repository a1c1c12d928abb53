from tests.laws.suite import laws

TestProcesses = laws(examples=10, workers=2, executor="process")
