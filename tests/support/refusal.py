"""What a refused checkpoint must look like to its user."""

from unittest.mock import Mock

import pytest

from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.errors import CheckpointError
from tandem.models import build_model


def load(model):
    """Asks for every tensor, as a start-up does, but packs none."""
    checkpoint = open_checkpoint(str(model))
    ops = Mock(pack_vocabulary=lambda embedding, head: (embedding, head))
    build_model(checkpoint.config, checkpoint.weights(), ops)
    return checkpoint


def assert_refused(model, *phrases):
    with pytest.raises(CheckpointError) as caught:
        load(model)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 500
    for phrase in phrases:
        assert phrase in message
