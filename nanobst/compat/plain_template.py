"""The plain chat template of the second release, which its models and prepared folders record."""

from nanobst.tokenizer.chat import DEFAULT_TEMPLATE

SECOND_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + (message.content or '') }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def are_alike(template: str, other: str) -> bool:
    """Today's plain template differs only by having a place for tools and reasoning."""
    return template == other or {template, other} == {SECOND_TEMPLATE, DEFAULT_TEMPLATE}
