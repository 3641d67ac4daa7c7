from nanobst.tokenizer.kinds import JsonTokenizer as JsonTokenizer
