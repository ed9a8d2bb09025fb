"""Makes `python -m nce_lm` the same as the `nce-lm` command."""

from nce_lm.cli.app import main

if __name__ == "__main__":
    main()
