"""The entry point of `python -m shuffletruffle`."""

from shuffletruffle.commands.cli import main

if __name__ == "__main__":
    main()
