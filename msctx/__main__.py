from msctx.cli import main

main(prog_name="msctx")
