"""Reader for the nuScenes dataset."""
