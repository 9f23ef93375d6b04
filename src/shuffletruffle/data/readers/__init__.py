"""The readers of labelled images, which the pipeline and `audit` share. Start at `registry.open_path`."""
