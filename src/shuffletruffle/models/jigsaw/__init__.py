"""A learned jigsaw solver, which restores the order of an image's shuffled patches. solver.py has the overview."""
