"""What `shardforge build` is made of.

`config` reads the file and `matrix` spreads it into entries. `runner` compiles each entry, in `processes` or on a
`remote` server, and takes it through `budgets` and `checks`. The `outcomes` go to the `log`, `junit` and `github`.
"""
