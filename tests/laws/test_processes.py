from tests.laws.suite import laws

TestProcesses = laws(examples=3, workers=2, executor="process")
