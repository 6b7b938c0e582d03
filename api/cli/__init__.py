"""The `lbd` command."""

import sys

from keras_lbd.training.libraries import require_full_install, set_up_own_process


def main() -> None:
    """The entry point of `lbd`. It runs the commands, if all that they need is installed."""
    try:
        require_full_install("`lbd`")
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    set_up_own_process()
    from keras_lbd.cli import app

    app.main()
