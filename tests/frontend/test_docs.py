import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "python-api.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("example", "printed"),
    list(zip(EXAMPLES, [r" Paris\.\n.+", r".*\S", r"(posi|nega)tive\n"], strict=True)),
    ids=["LLM", "AsyncLLM", "structured"],
)
def test_the_examples_run(example, printed, real_model, capsys):
    exec(example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(real_model)), {})
    assert re.match(printed, capsys.readouterr().out, re.DOTALL)
