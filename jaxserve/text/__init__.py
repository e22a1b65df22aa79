"""Between text and tokens: chat messages, tools, grammars, detokenizing, and the parsers of an answer."""
