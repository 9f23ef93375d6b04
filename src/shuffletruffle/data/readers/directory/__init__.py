"""A directory of image files, labelled by its subdirectories or by tables."""
