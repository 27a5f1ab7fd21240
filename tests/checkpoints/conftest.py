import json
import shutil

import pytest


@pytest.fixture
def edited(tiny_model, tmp_path):
    """Makes a copy of a tiny checkpoint, with fields of its config changed or dropped."""

    def edit(name="llama", drop=(), **changes):
        folder = shutil.copytree(tiny_model(name), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept | changes, indent=2))
        return folder

    return edit


@pytest.fixture
def sharded(tiny_model, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="600KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) == 3
    return tmp_path / "sharded"
