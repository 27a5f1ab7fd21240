import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md").read_text() + (ROOT / "docs" / "python-api.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL)
PRINTED = [r" Paris\.\n", r" Paris\.\n.+", r".*\S", r"(posi|nega)tive\n"]


@pytest.mark.parametrize(
    ("example", "printed"),
    list(zip(EXAMPLES, PRINTED, strict=True)),
    ids=["README", "LLM", "AsyncLLM", "structured"],
)
def test_the_examples_run(example, printed, real_model, capsys):
    exec(example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(real_model)), {})
    assert re.match(printed, capsys.readouterr().out, re.DOTALL)
