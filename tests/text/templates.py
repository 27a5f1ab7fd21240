"""Small chat templates, each with the marks by which one family's formats are recognised."""

HERMES = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call with <tool_call>.<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

_TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson }}"
QWEN_XML = _TURNS + "<tool_call><function=f><parameter=p>"
LLAMA3 = _TURNS + '<|start_header_id|>{"name": name, "parameters": arguments}'
MISTRAL = (
    "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.id }}{% endfor %}{% endfor %}"
    "{{ tools | tojson }}"
)
MISTRAL_ARGS = MISTRAL + "[ARGS]"

FORMATS = {
    "hermes": HERMES,
    "qwen_xml": QWEN_XML,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
}
