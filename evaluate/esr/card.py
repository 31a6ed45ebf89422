"""The model card of an event model."""

from typing import Any

from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel

_EXAMPLE = """
height, width, count = 32, 48, 5000
x, y, p = np.random.randint([width, height, 2], size=(count, 3)).T
events = np.rec.fromarrays([x, y, np.arange(count) * 10, p], names="x,y,t,p")  # t in microseconds
result = predictor.predict(events, (height, width))
output_events = np.concatenate([result.events, predictor.flush().events])
print(len(output_events))
"""
_CARD = TaskCard("Super-resolution of event streams", ("super-resolution", "event-camera"), _EXAMPLE)


def create_card(loaded: LoadedModel[Any, Any]) -> TaskCard:
    """Return the card, with an example that runs on these weights."""
    if loaded.config.data.mode in ("time", "frame"):
        # The windows of such weights are defined by their training files, so a stream needs its own.
        return _CARD._replace(load_arguments=', data={"mode": "events", "window": 1024, "overlap": 512}')
    return _CARD
