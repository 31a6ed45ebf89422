"""BEVCar data: camera images, radar points and bird's-eye-view masks from nuScenes or a custom rig."""
