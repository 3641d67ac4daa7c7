"""Where the scripts, shipped configs and dataset recipes are."""

from pathlib import Path


def checkout_root() -> Path:
    """The folder with train.py, config/ and data/: the checkout, or their copy inside an installed wheel."""
    package = Path(__file__).resolve().parent
    return package / "_scripts" if (package / "_scripts").is_dir() else package.parent
