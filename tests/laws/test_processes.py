from tests.laws.suite import laws

TestProcesses = laws(examples=4, workers=2, executor="process")
