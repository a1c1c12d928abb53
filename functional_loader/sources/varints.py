"""Integers as protobuf and Thrift store them: 7 bits a byte, and the top bit if more follow."""

LONGEST = 10


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The integer that starts at `at`, and where it ends."""
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    value = 0
    for place, byte in enumerate(data[at : at + LONGEST]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("an integer has no end")
