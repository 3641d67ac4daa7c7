from nanobst.tokenizer.model_files import read_meta_pkl as read_meta_pkl
