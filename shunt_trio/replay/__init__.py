"""`shunt replay`: what each router would have cost on sessions that have already happened.

`transcripts` finds and reads Claude Code's files, and `requests` rebuilds the turns behind them.
`simulation` puts those through the server's own routers, and `results` shows what came of it.
"""
