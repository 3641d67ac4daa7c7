"""Hugging Face folders with tiny random models, whose tokenizers and templates have the shapes of real ones."""

import pytest
import tokenizers as tk
import torch
from tiny_checkpoints import TEXT, randomised

transformers = pytest.importorskip("transformers")

CHATML = """\
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}{% endif %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and loop.last and THINKS %}{{ '<think></think>\\n' }}{% endif %}
    {{- m.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
HEADERS = """\
{{- bos_token + 'Year: ' + strftime_now('%Y') }}
{%- for m in messages %}{{ '<|head|>' + m.role + '\\n\\n' }}
{%- generation %}{{ m.content | trim }}{% endgeneration %}<|eot|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant\\n\\n' }}{% endif %}"""
# It moves the system's words into the last question, so no part of a chat starts as the whole does.
INSTRUCTIONS = """\
{{- bos_token }}{% set said = namespace(system='') %}
{%- for m in messages %}
    {%- if m.role == 'system' %}{% set said.system = m.content + ' ' %}{% continue %}{% endif %}
    {%- if m.role == 'user' %}{{ '[INST] ' + (said.system if loop.revindex <= 2 else '') + m.content + '[/INST]' }}
    {%- elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}
    {%- else %}{{ raise_exception('Only users and assistants speak') }}{% endif %}
{%- endfor %}"""
# It writes a call's arguments with tojson whatever their type, and the reasoning of the last exchange alone.
AGENT = """\
{%- macro answer(m, thinks) %}
    {%- if thinks and m.reasoning_content %}{{ '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif %}
    {{- m.content | trim }}
    {%- for c in m.tool_calls %}{{ '<call>' ~ c.function.name ~ c.function.arguments | tojson ~ '</call>' }}{% endfor %}
    {{- '<|im_end|>' }}
{%- endmacro %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.question = m %}{% endfor %}
{%- set now = namespace(begun=false) %}
{%- for m in messages %}
    {%- set now.begun = now.begun or m is sameas last.question %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' }}
    {%- if m.role != 'assistant' %}{{ m.content ~ (' #' ~ m.tool_call_id if m.tool_call_id else '') ~ '<|im_end|>' }}
    {%- elif m.weight == 0 %}{{ answer(m, now.begun) }}
    {%- else %}{% generation %}{{ answer(m, now.begun) }}{% endgeneration %}
    {%- endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip


def byte_level(specials, bos=None):
    backend = tk.Tokenizer(tk.models.BPE())
    backend.pre_tokenizer, backend.decoder = tk.pre_tokenizers.ByteLevel(False), tk.decoders.ByteLevel()
    alphabet = tk.pre_tokenizers.ByteLevel.alphabet()
    trainer = tk.trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    backend.add_special_tokens(specials)
    backend.post_processor = _starting_with(backend, bos) if bos else tk.processors.ByteLevel()
    return backend


def sentencepiece(metaspace=False):
    """A made-up space first, in either of its two spellings, and bytes for what the vocabulary lacks."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecasmo"]
    vocab = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = tk.Tokenizer(tk.models.BPE(vocab, merges, byte_fallback=True))
    n, d = tk.normalizers, tk.decoders
    if metaspace:
        backend.pre_tokenizer = tk.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    backend.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = _starting_with(backend, "<s>")
    return backend


def _starting_with(backend, bos):
    return tk.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))])


def _family(name):
    """Its model_type, settings, vocabulary, special tokens, end tokens and template."""
    if name == "llama3.2":
        backend = byte_level(["<|begin|>", "<|end|>", "<|head|>", "<|eot|>"], bos="<|begin|>")
        keys = dict(rope_parameters=dict(LLAMA3_ROPE), tie_word_embeddings=True)
        marks = dict(bos_token="<|begin|>", eos_token="<|eot|>")
        return "llama", keys, backend, marks, ["<|end|>", "<|eot|>"], HEADERS
    if name == "llama2":
        marks = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
        return "llama", {}, sentencepiece(), marks, ["</s>"], INSTRUCTIONS
    qwen = transformers.Qwen2Tokenizer().backend_tokenizer  # for its way of splitting words
    backend = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.normalizer, backend.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    marks = dict(pad_token="<|endoftext|>", additional_special_tokens=["<|im_start|>", "<|im_end|>"])
    if name == "qwen2.5":  # a base model: its template ends turns with a token that does not end its texts
        marks["eos_token"] = "<|endoftext|>"
        return "qwen2", {}, backend, marks, ["<|endoftext|>"], CHATML.replace("THINKS", "false")
    ends, marks["eos_token"] = ["<|im_end|>", "<|endoftext|>"], "<|im_end|>"
    return "qwen3", dict(head_dim=16), backend, marks, ends, CHATML.replace("THINKS", "true")


FAMILIES = ["llama2", "llama3.2", "qwen2.5", "qwen3"]


def pretrained(tmp_path_factory, name):
    """The folder of one of FAMILIES. Tests share it, so they must not change it."""
    folder = tmp_path_factory.getbasetemp() / f"pretrained-{name}"
    if folder.exists():
        return folder
    kind, keys, backend, marks, ends, template = _family(name)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **marks
    )
    end_ids = list(map(backend.token_to_id, ends))
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=300, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=512, bos_token_id=tokenizer.bos_token_id,
        eos_token_id=end_ids[0], **keys,
    )  # fmt: skip
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    model.generation_config.update(eos_token_id=end_ids, do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
