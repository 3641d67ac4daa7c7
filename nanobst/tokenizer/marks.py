from nanobst.tokenizer.turns import REASONING_KEYS as REASONING_KEYS
