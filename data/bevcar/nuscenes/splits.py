"""The table versions of the nuScenes splits, and the day, rain and night conditions."""

CONDITIONS = ("day", "rain", "night")

# The table versions that contain each split, in order of preference. `val` on the mini tables means `mini_val`.
SPLIT_VERSIONS = {
    **dict.fromkeys(["train", "val", *(f"val_{name}" for name in CONDITIONS)], ("trainval", "mini")),
    **dict.fromkeys(["mini_train", "mini_val"], ("mini", "trainval")),
    "test": ("test",),
    "all": ("trainval", "mini", "test"),  # every scene in the tables, regardless of its name
}


def parse_condition(description: str) -> int:
    """Return the index into `CONDITIONS` for a scene description. Night takes precedence over rain."""
    for condition in ("night", "rain"):
        if condition in description.lower():
            return CONDITIONS.index(condition)
    return CONDITIONS.index("day")
