from tests.laws.suite import laws

TestInline = laws(examples=50)
