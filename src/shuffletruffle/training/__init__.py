"""One training loop for every model and device, independent of DVC and MLflow. Start reading at loop.py."""
