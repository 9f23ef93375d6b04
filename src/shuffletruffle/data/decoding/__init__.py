"""Decoding a file of any format and bit depth into the RGB image that a viewer shows."""
