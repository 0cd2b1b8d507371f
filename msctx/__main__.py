import gc


def run() -> None:
    gc.set_threshold(200_000)  # `check` is mostly imports, which leave no garbage to look for
    from msctx.cli import main

    main(prog_name="msctx")


if __name__ == "__main__":
    run()
