"""Where `veil` and `python -m veil` start."""


def main() -> None:
    try:
        from veil.cli.main import main
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    main()


if __name__ == "__main__":
    main()
