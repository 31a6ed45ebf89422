"""The generator of inputs for each group of parsers."""

from fuzz.checkpoints import generate_checkpoint
from fuzz.clouds import generate_pcd
from fuzz.events import generate_recording
from fuzz.tables import generate_table

TARGETS = {
    "events": generate_recording,
    "pcd": generate_pcd,
    "checkpoints": generate_checkpoint,
    "tables": generate_table,
}
