"""The code that the DVC stage scripts share: configuration, planning, and running a stage."""
