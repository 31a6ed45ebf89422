"""ROS 1 bags, ROS 2 bags and MCAP files as frames of a rig. Only `bag` and `definitions` import rosbags."""
