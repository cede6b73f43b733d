"""Where `veil` and `python -m veil` start."""

import gc


def main() -> None:
    gc.disable()  # until the command's modules are loaded: see `veil.cli.running.importing`
    try:
        from veil.cli.main import main
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    main()


if __name__ == "__main__":
    main()
