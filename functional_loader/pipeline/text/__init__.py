"""Maps from text to tokens: `fl.tokenize` and `fl.chat`."""
