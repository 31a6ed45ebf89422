"""Generator of synthetic street scenes in the nuScenes file format."""
