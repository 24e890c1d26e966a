"""Turns the config file into one frozen `Config`, or an error that says what is wrong and where.

`load` finds the file and runs the steps: `secrets` expands `${...}`, `tables` reads the TOML into
the structs of `schema` and `routers`, `upstreams` applies presets and reads keys, and `checks`
tests the rules that span entries. The result is in `resolved`, which also turns a model id into its
chain of backends. Prices and abilities of models are in `catalog.csv`, and `offer` is what Claude
Code must be told of it all.
"""
