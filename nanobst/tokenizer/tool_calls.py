from nanobst.tokenizer.chat import as_calls as as_calls
from nanobst.tokenizer.chat import as_tools as as_tools
from nanobst.tokenizer.chat import calls_in_words as calls_in_words
